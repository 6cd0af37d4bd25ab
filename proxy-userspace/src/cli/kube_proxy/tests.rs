use std::{collections::BTreeSet, fs};

use clap::{CommandFactory as _, Parser};

use super::{honoured::Mode, setting::Rule, *};
use crate::host::conntrack_limits::Limits;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
const MANUAL: &str = include_str!("../../../../docs/configuration.md");

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    kube_proxy: KubeProxy,
}

/// With FILE for the file's name.
fn read(file: &str, flags: &str) -> Result<Honoured, String> {
    let path = std::env::temp_dir().join(format!("socklb-{}", fastrand::Rng::new().u64(..)));
    fs::write(&path, file).unwrap();
    let name = path.to_str().unwrap();
    let flags =
        Flags::try_parse_from(["", "--config", name].into_iter().chain(flags.split_whitespace()));
    let read = flags.map_err(anyhow::Error::from).and_then(|it| it.kube_proxy.read());
    fs::remove_file(&path).unwrap();
    let mut honoured = read.map_err(|error| error.to_string().replace(name, "FILE"))?;
    honoured.warnings.iter_mut().for_each(|it| *it = it.replace(name, "FILE"));
    Ok(honoured)
}

#[test]
fn the_file_of_eks_is_taken_without_a_warning() {
    let honoured = read(include_str!("eks.yaml"), "--v=2").unwrap();
    assert_eq!(honoured.warnings, [""; 0]);
    assert_eq!(honoured.kubeconfig.unwrap().to_str(), Some("/var/lib/kube-proxy/kubeconfig"));
    assert_eq!(honoured.metrics_address, "0.0.0.0:10249".parse().ok());
    assert_eq!(honoured.nat.conntrack, Limits::default());
}

#[test]
fn null_is_the_default_and_a_zero_limit_is_left_alone() {
    let file = format!("{HEAD}conntrack:\n  maxPerCore: 0\n  min: null\n  udpTimeout: 1m30s\n");
    let expected = Limits { per_core: 0, udp_seconds: 90, ..Limits::default() };
    assert_eq!(read(&file, "").unwrap().nat.conntrack, expected);
}

#[test]
fn flags_beat_the_file() {
    let file =
        format!("{HEAD}mode: ipvs\nipvs: {{scheduler: sh}}\nnftables: {{masqueradeAll: true}}\n");
    let flags = "--proxy-mode nftables --masquerade-all=false -v 5 --oom-score-adj -999";
    let expected = Honoured { mode: Mode::Nftables, debug_logs: true, ..Honoured::default() };
    assert_eq!(read(&file, flags), Ok(expected));
}

#[test]
fn node_ports_stay_on_the_addresses_that_the_mode_had() {
    for (flags, expected) in [
        ("", "[] true"),
        ("--iptables-localhost-nodeports=false", "[] false"),
        ("--proxy-mode=ipvs", "[] false"),
        ("--proxy-mode=nftables", "[Primary] false"),
    ] {
        let honoured = read(HEAD, flags).unwrap();
        let rules = honoured.node_ports(Vec::new());
        assert_eq!(format!("{rules:?} {}", honoured.has_loopback_node_ports(&rules)), expected);
    }
}

#[test]
fn hashing_schedulers_are_honoured_and_those_that_weigh_load_are_warned_about() {
    use proxy_common::Balance::{FlowHash, SourceHash};
    for (scheduler, balance, is_warned) in [
        ("sh", Some(SourceHash), false),
        ("mh", Some(FlowHash), false),
        ("rr", None, false),
        ("lc", None, true),
        ("dh", None, true),
    ] {
        let honoured = read(&format!("{HEAD}ipvs: {{scheduler: {scheduler}}}\nmode: ipvs"), "");
        let Honoured { balance: found, warnings, .. } = honoured.unwrap();
        let warning = warnings.iter().find(|it| it.starts_with("FILE:3: ipvs.scheduler"));
        assert_eq!((found, warning.is_some()), (balance, is_warned), "{scheduler}");
    }
}

#[test]
fn what_has_no_effect_is_warned_about_with_its_place() {
    let file = format!(
        "kind: Other\nmode: x\n---\n{HEAD}# mode: x\nmode: ipvs\nportRange: 1-2\n\
         conntrack:\n  udpTimeout: 0s\nipvs:\n  udpTimeout: 5s\niptables:\n  masqueradeAl: true\n"
    );
    let warnings = read(&file, "--profiling").unwrap().warnings;
    let starts = [
        "FILE:14: iptables.masqueradeAl is no setting",
        "FILE:8: portRange is \"1-2\": socklb has no",
        "FILE:12: ipvs.udpTimeout is \"5s\"",
        "FILE:7: mode is \"ipvs\"",
        "--profiling is \"true\"",
    ];
    assert_eq!(warnings.len(), starts.len(), "{warnings:#?}");
    for start in starts {
        assert!(warnings.iter().any(|it| it.starts_with(start)), "{start} in {warnings:#?}");
    }
}

#[test]
fn a_mistake_gets_its_cause_and_place() {
    let with = |rest: &str| format!("{HEAD}{rest}");
    for (file, flags, expected) in [
        (with("mode: kernelspace"), "", "FILE:3: mode is \"kernelspace\": give iptables"),
        (
            with("iptables:\n  syncPeriod: 30"),
            "",
            "FILE:4: iptables.syncPeriod is \"30\": give a time",
        ),
        (
            with("clusterCIDR: 10.244.0.0"),
            "",
            "FILE:3: clusterCIDR is \"10.244.0.0\": give a range",
        ),
        (with("conntrack: 5"), "", "FILE:3: conntrack is 5; it is a section"),
        (with("a: b\n c: d"), "", "FILE:4: it is not valid YAML"),
        (HEAD.replace("v1alpha1", "v2"), "", "FILE:1: apiVersion is"),
        ("kind: ConfigMap".into(), "", "FILE has no `kind: KubeProxyConfiguration`"),
        (with(&"#".repeat(1 << 20)), "", "FILE is larger than 1 MiB"),
        (with(""), "--conntrack-min=-1", "--conntrack-min is \"-1\": give a whole number"),
        (with(""), "--cleanup", "--cleanup is \"true\": run `socklb cleanup`"),
        (with(""), "--masquerade-al", "a similar argument exists: '--masquerade-all'"),
    ] {
        let error = read(&file, flags).unwrap_err();
        assert!(error.contains(expected), "{expected:?} is not in {error:?}");
    }
}

/// The rows of the tables under a heading, as cells.
fn rows(heading: &str) -> impl Iterator<Item = Vec<&'static str>> {
    let section = MANUAL.split("\n## ").find(|it| it.starts_with(heading)).unwrap_or_default();
    let rows = section.lines().filter(|line| line.starts_with('|') && line.contains('`'));
    rows.map(|row| row.split('|').skip(1).map(str::trim).collect())
}

fn quoted(cell: &'static str) -> impl Iterator<Item = &'static str> {
    cell.split('`').skip(1).step_by(2).filter_map(|it| it.split(' ').next())
}

#[test]
fn the_manual_marks_every_setting_as_it_is_treated() {
    let listed = rows("kube-proxy's settings").flat_map(|row| {
        let treatment = row[2].split([' ', '.', ',']).next().unwrap();
        quoted(row[0]).chain(quoted(row[1])).map(move |it| (it.trim_start_matches('-'), treatment))
    });
    let real = SETTINGS.iter().flat_map(|setting| {
        let treatment = match setting.rule {
            Rule::Honoured(_) => "Honoured",
            Rule::Warned { .. } => "Warned",
            Rule::Fatal { .. } => "Fatal",
        };
        [setting.field, setting.flag]
            .into_iter()
            .filter(|it| !it.is_empty())
            .map(move |it| (it, treatment))
    });
    let (listed, real) = (BTreeSet::from_iter(listed), BTreeSet::from_iter(real));
    assert_eq!(Vec::from_iter(listed.symmetric_difference(&real)), [&("", ""); 0]);
}

#[test]
fn the_manual_lists_every_flag_with_its_default() {
    let cli = crate::cli::Cli::command();
    for name in ["run", "cleanup", "uninstall"] {
        let flags =
            cli.find_subcommand(name).unwrap().get_arguments().filter(|it| !it.is_hide_set());
        let mut rows = Vec::from_iter(rows(&format!("`socklb {name}`")));
        let mut listed = BTreeSet::from_iter(rows.iter().flat_map(|row| quoted(row[0])));
        for flag in flags {
            let long = format!("--{}", flag.get_long().unwrap());
            assert!(listed.remove(&*long), "{long} of {name} is not listed");
            let row = rows.iter_mut().find(|row| quoted(row[0]).any(|it| it == long)).unwrap();
            for default in flag.get_default_values() {
                let shown = row[1].replace(',', "");
                assert!(
                    shown.contains(default.to_str().unwrap()),
                    "{long}: {default:?} in {shown}"
                );
            }
        }
        assert!(listed.is_empty(), "{name} has no {listed:?}");
    }
}
