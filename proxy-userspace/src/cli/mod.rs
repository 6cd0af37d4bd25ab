//! The command line, one file a subcommand.

mod cleanup;
mod completions;
mod doctor;
mod explain;
mod flags;
mod flows;
mod kube_proxy;
mod logging;
mod output;
mod pods;
mod prepare;
mod run;
mod services;
mod status;
mod top;
mod trace;
mod uninstall;

use std::process::ExitCode;

use clap::{CommandFactory as _, Parser, Subcommand};

use self::output::{Found, Unread};
use crate::{
    agent::Exit, datapath::Busy, escape::Escaped, survey::selection::NoSuchName, version::VERSION,
};

/// A kube-proxy replacement that balances Kubernetes Services inside connect().
#[derive(Parser)]
#[command(name = "socklb", version = VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Status(status::Status),
    Services(services::Services),
    Explain(explain::Explain),
    Flows(flows::Flows),
    Top(top::Top),
    Trace(trace::Trace),
    Doctor(doctor::Doctor),
    Prepare(prepare::Prepare),
    Cleanup(cleanup::Cleanup),
    Uninstall(uninstall::Uninstall),
    Completions(completions::Completions),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(run) => run.execute().map(|()| Found::Nothing),
        Command::Status(status) => status.execute(),
        Command::Services(services) => services.execute(),
        Command::Explain(explain) => explain.execute(),
        Command::Flows(flows) => flows.execute(),
        Command::Top(top) => top.execute(),
        Command::Trace(trace) => trace.execute().map(|()| Found::Nothing),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Prepare(prepare) => prepare.execute().map(|()| Found::Nothing),
        Command::Cleanup(cleanup) => cleanup.execute().map(|()| Found::Nothing),
        Command::Uninstall(uninstall) => uninstall.execute().map(|()| Found::Nothing),
        Command::Completions(completions) => {
            completions.execute(Cli::command()).map(|()| Found::Nothing)
        }
    };
    let error = match outcome {
        Ok(Found::Nothing) => return ExitCode::SUCCESS,
        Ok(Found::Trouble) => return ExitCode::from(Exit::Found as u8),
        Err(error) if error.is::<Unread>() => return ExitCode::SUCCESS,
        Err(error) => error,
    };
    eprintln!("socklb: {}", Escaped(&format!("{error:#}")));
    ExitCode::from(match error {
        _ if error.is::<Busy>() => Exit::AnotherAgentRuns,
        _ if error.is::<NoSuchName>() => Exit::Found,
        _ => Exit::Failed,
    } as u8)
}
