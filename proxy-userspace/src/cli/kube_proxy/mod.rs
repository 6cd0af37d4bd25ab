//! kube-proxy's flags and its configuration file, taken as they are.

mod file;
mod honoured;
mod setting;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

pub use self::honoured::Honoured;
use self::{
    setting::{Given, Kind, Setting},
    table::{FEATURE_GATES, SETTINGS},
};

const CONFIG: &str = "config";

/// `--config`, and those of kube-proxy's flags that are not ours too.
pub struct KubeProxy {
    config: Option<PathBuf>,
    flags: Vec<Given>,
}

impl KubeProxy {
    /// Flags beat the file, and for feature gates one by one.
    pub fn read(&self) -> Result<Honoured> {
        let mut honoured = Honoured::default();
        let in_file = match &self.config {
            Some(path) => file::read(path, &mut honoured.warnings)?,
            None => Vec::new(),
        };
        let is_beaten = |it: &&Given| {
            it.setting.field != FEATURE_GATES
                && self.flags.iter().any(|flag| flag.setting.flag == it.setting.flag)
        };
        let mut all = Vec::from_iter(in_file.iter().filter(|it| !is_beaten(it)).chain(&self.flags));
        all.sort_by_key(|it| it.setting.field != "mode");
        for Given { setting, text, place } in all {
            let warning = setting
                .apply(&mut honoured, text)
                .map_err(|cause| anyhow!("{place} is {text:?}: {cause}"))?;
            honoured.warnings.extend(warning.map(|why| format!("{place} is {text:?}: {why}")));
        }
        // A flag that stands for several fields has been warned of for each.
        honoured.warnings.dedup();
        Ok(honoured)
    }
}

fn has_flag(setting: &Setting) -> bool {
    !setting.is_ours && !setting.flag.is_empty()
}

/// Each flag once. Two fields may share one.
fn flags() -> impl Iterator<Item = &'static Setting> {
    let is_first = |(index, it): &(usize, &Setting)| {
        has_flag(it) && SETTINGS[..*index].iter().all(|s| s.flag != it.flag)
    };
    SETTINGS.iter().enumerate().filter(is_first).map(|(_, it)| it)
}

impl Args for KubeProxy {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new(CONFIG).long(CONFIG).value_name("FILE").value_parser(value_parser!(PathBuf)).help(
            "A KubeProxyConfiguration. Flags beat it, and kube-proxy's own flags are accepted too",
        );
        let hidden = |setting: &Setting| {
            let arg =
                Arg::new(setting.flag).long(setting.flag).action(ArgAction::Append).hide(true);
            match setting.kind {
                Kind::Bool => {
                    arg.num_args(0..=1).require_equals(true).default_missing_value("true")
                }
                _ => arg.allow_negative_numbers(true).short((setting.flag == "v").then_some('v')),
            }
        };
        command.arg(config).args(flags().map(hidden))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for KubeProxy {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &'static Setting| {
            let text = matches.get_many::<String>(setting.flag)?.next_back()?.clone();
            Some(Given { setting, text, place: format!("--{}", setting.flag) })
        };
        let flags = Vec::from_iter(SETTINGS.iter().filter(|it| has_flag(it)).filter_map(given));
        // A flag that can never work is a usage error, as ours are.
        let alone = Self { config: None, flags };
        alone.read().map_err(|error| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}"))
        })?;
        Ok(Self { config: matches.get_one(CONFIG).cloned(), ..alone })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|fresh| *self = fresh)
    }
}
