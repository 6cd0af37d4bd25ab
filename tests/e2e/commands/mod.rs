//! The operator's commands. `UPDATE_EXPECT=1 cargo xtask test commands` rewrites the snapshots.

mod doctor;
mod explain;
mod faults;
mod flows;
mod from_file;
mod snapshots;
mod symptoms;
mod top;
pub mod trace;

use std::process::Command;

use anyhow::{Result, ensure};
use expect_test::expect_file;
use lab::{Lab, Place::NodeA};
use regex_lite::Regex;
use serde_json::Value;

/// What differs from run to run, and what stands for it in a snapshot.
const VARYING: [(&str, &str); 15] = [
    (r#"(digest"?:? )\d+"#, "${1}0"),
    (r"process \d+", "process PID"),
    (r"commit \w+", "commit COMMIT"),
    (r"(\d+[ms] )+ago", "TIME ago"),
    (r#"(SecondsAgo": )[\d.]+"#, "${1}0"),
    (r"(\d{4}-\d\d-\d\dT)?\d\d:\d\d:\d\d\.\d{3}Z?", "TIME"),
    (r#"(pid"?:? ?)\d+"#, "${1}0"),
    (r"[\w:-]+\[\d+\](\)?) *", "COMMAND[PID]$1  "),
    (r#"("command":")[^"]+"#, "${1}COMMAND"),
    (r"(172\.30\.0\.100):\d{4,5} on (\w+) *", "$1:PORT on $2 "),
    (r#"("masquerade":"[\d.]+|"expiresSeconds"):\d+"#, "$1:0"),
    (r"(Generation |generation\x22: )\d+", "${1}1"),
    (r"tcx links|clsact filters", "KIND"),
    (r"(?m)^(WARN: socklb can run here).*", "$1"),
    (
        r"(?m)^(ok  |WARN|--  )  conntrack .*\n( +Remedy: .*\n)?",
        "CONNTRACK, which depends on the machine\n",
    ),
];

fn finish(mut command: Command, code: i32) -> Result<String> {
    let output = command.output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(
        output.status.code() == Some(code),
        "{command:?} ended with {}:\n{text}",
        output.status
    );
    Ok(text)
}

/// The output of a command on node-a, which must end with `code`.
pub fn socklb(lab: &Lab, arguments: &str, code: i32) -> Result<String> {
    let mut command = lab.socklb(NodeA)?;
    command.args(arguments.split_whitespace());
    finish(command, code)
}

/// The same for a command that prints one JSON value.
fn socklb_json(lab: &Lab, arguments: &str, code: i32) -> Result<Value> {
    Ok(serde_json::from_str(&socklb(lab, &format!("{arguments} --json"), code)?)?)
}

/// The lines of `text` that are JSON.
fn json_lines(text: &str) -> Result<Vec<Value>> {
    let lines = text.lines().filter(|line| line.starts_with('{'));
    Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
}

/// For columns whose widths vary from run to run.
fn squeezed(text: &str) -> String {
    Regex::new("  +").unwrap().replace_all(text, "  ").into()
}

#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    let steady = VARYING.iter().fold(text.to_owned(), |text, (pattern, name)| {
        Regex::new(pattern).unwrap().replace_all(&text, *name).into()
    });
    expect_file![format!("{}/e2e/commands/expected/{name}", env!("CARGO_MANIFEST_DIR"))]
        .assert_eq(&steady);
}
