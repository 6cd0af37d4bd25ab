//! `cargo xtask bench`: builds the benchmark, and runs it on the binary that is shipped.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use clap::Args;

use crate::{
    lab_build::{self, LabBinaries},
    privilege,
    shell::{Run as _, cargo, step, target},
    tools::{self, Need},
};

#[derive(Args)]
pub struct Options {
    /// Up to 1,000 Services, in about three minutes
    #[arg(long)]
    quick: bool,
    /// Only this many Services of 10 backends
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=50_000))]
    services: Option<u32>,
    /// Leave kube-proxy out
    #[arg(long)]
    alone: bool,
    /// Instead, follow memory and kernel objects through ten minutes of churn
    #[arg(long, conflicts_with = "alone")]
    soak: bool,
    /// Instead, cut a node off under traffic, and measure what outlier detection costs
    #[arg(long, conflicts_with_all = ["alone", "soak"])]
    outliers: bool,
    /// Where the JSON and the charts go [default: target/bench]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(Options { quick, services, alone, soak, outliers, out }: Options) -> Result<()> {
    privilege::explain()?;
    tools::ensure(&[Need::Build, Need::Lab, Need::Tests])?;
    let binaries = lab_build::lab()?;
    step("Building the benchmark");
    // Unoptimised, it would slow the bare list and watch, which socklb is held against.
    cargo(&["build", "--release", "--package=bench"]).run()?;
    let part = if soak {
        "soak"
    } else if outliers {
        "outliers"
    } else if alone {
        "alone"
    } else {
        "all"
    };
    let (scale, out) =
        (if quick { "quick" } else { "full" }, out.unwrap_or(target().join("bench")));
    let path = ("PATH", tools::path_after(tools::newer_nft()?)?);
    command("release", &binaries, Some(path), [scale, part], &out)?
        .args(services.map(|it| it.to_string()))
        .run()
}

pub fn build_tiny() -> Result<()> {
    // With xtask, the libraries get the features that they were already built with.
    cargo(&["build", "--package=bench", "--package=xtask", "--bin=bench"]).run()?;
    cargo(&["test", "--package=bench", "--package=xtask", "--bin=bench"]).run()
}

/// Only to keep it working. The figures mean nothing.
pub fn tiny(binaries: &LabBinaries) -> Result<Vec<Command>> {
    let out = target().join("bench-tiny");
    ["all", "soak", "outliers"]
        .into_iter()
        .map(|part| command("debug", binaries, None, ["tiny", part], &out))
        .collect()
}

fn command(
    profile: &str,
    binaries: &LabBinaries,
    variable: Option<(&'static str, OsString)>,
    arguments: [&str; 2],
    out: &Path,
) -> Result<Command> {
    fs::create_dir_all(out)?;
    let mut command =
        privilege::lab_command_with(&target().join(profile).join("bench"), binaries, variable)?;
    command.args(arguments).arg(out);
    Ok(command)
}
