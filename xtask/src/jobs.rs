//! Long runs of tests, two at a time. One that fails does not stop the others.

use std::{
    fs::{self, File},
    io::{self, Write as _},
    path::PathBuf,
    process::Command,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::shell::{Run as _, step, target};

/// A guest has one CPU, and the tests are to fit a machine with two.
const WORKERS: usize = 2;
/// Held while a job's commands are made, since two may fetch one tool into one place.
static PREPARING: Mutex<()> = Mutex::new(());

/// Its commands run in turn. They are made only then, since that may build or fetch something.
pub struct Job<'a> {
    name: String,
    commands: Box<dyn FnOnce() -> Result<Vec<Command>> + Send + 'a>,
}

pub struct Finished {
    name: String,
    took: Duration,
    result: Result<()>,
}

fn log(name: &str) -> PathBuf {
    target().join("test-logs").join(name).with_added_extension("log")
}

fn show_log(name: &str) -> Result<()> {
    let mut output = io::stdout().lock();
    writeln!(output, "==> The output of {name}")?;
    Ok(output.write_all(&fs::read(log(name))?)?)
}

impl<'a> Job<'a> {
    /// `name` is also its log's.
    pub fn new(
        name: impl Into<String>,
        commands: impl FnOnce() -> Result<Vec<Command>> + Send + 'a,
    ) -> Self {
        Self { name: name.into(), commands: Box::new(commands) }
    }

    pub fn run(self) -> Finished {
        let (Self { name, commands }, began) = (self, Instant::now());
        let log = log(&name);
        step(&format!("Starting {name}; follow it in {}", log.display()));
        let run = || {
            log.parent().map(fs::create_dir_all).transpose()?;
            let file = File::create(&log)?;
            let commands = {
                let _alone = PREPARING.lock();
                commands()?
            };
            for mut command in commands {
                command.stdout(file.try_clone()?).stderr(file.try_clone()?).run()?;
            }
            show_log(&name)
        };
        let result = run();
        Finished { name, took: began.elapsed(), result }
    }
}

/// Begins them in their order, so put the longest first.
pub fn share(jobs: Vec<Job<'_>>) -> Vec<Finished> {
    let queue = Mutex::new(jobs.into_iter());
    let work = || Vec::from_iter(std::iter::from_fn(|| queue.lock().ok()?.next()).map(Job::run));
    thread::scope(|scope| {
        let workers = [(); WORKERS].map(|()| scope.spawn(work));
        workers.into_iter().flat_map(|it| it.join().expect("a job panicked")).collect()
    })
}

/// Shows the failures last, where the end of a log has them, and then a line for each job.
pub fn conclude(jobs: &[Finished]) -> Result<()> {
    let failed = Vec::from_iter(jobs.iter().filter(|it| it.result.is_err()).map(|it| &*it.name));
    failed.iter().try_for_each(|name| show_log(name))?;
    step("The results");
    for Finished { name, took, result } in jobs {
        let verdict = result.as_ref().map_or_else(|it| format!("FAILED: {it:#}"), |()| "ok".into());
        println!("  {name:<18} {:>3}:{:02}  {verdict}", took.as_secs() / 60, took.as_secs() % 60);
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_fails_the_run_and_the_later_jobs_still_run() {
        let job = |(name, script): (&'static str, &'static str)| {
            Job::new(name, move || {
                let mut shell = Command::new("sh");
                shell.args(["-c", script]);
                Ok(vec![shell])
            })
        };
        let scripts = [("self-a", "exit 1"), ("self-b", "exit 2"), ("self-c", "echo ran >&2")];
        let error = conclude(&share(scripts.map(job).into())).unwrap_err().to_string();
        assert!(error.contains("self-a") && error.contains("self-b"), "{error}");
        assert!(!error.contains("self-c"), "{error}");
        assert_eq!(fs::read_to_string(log("self-c")).unwrap(), "ran\n");
    }
}
