//! The operator's commands. `UPDATE_EXPECT=1 cargo xtask test commands` rewrites the snapshots.

mod doctor;
mod faults;
mod from_file;
mod snapshots;

use std::process::Command;

use anyhow::{Result, ensure};
use expect_test::expect_file;
use lab::{Lab, Place::NodeA};
use regex_lite::Regex;

/// What differs from run to run, and what stands for it in a snapshot.
const VARYING: [(&str, &str); 12] = [
    (r#"(digest"?:? )\d+"#, "${1}0"),
    (r"process \d+", "process PID"),
    (r"commit \w+", "commit COMMIT"),
    (r"(\d+[ms] )+ago", "TIME ago"),
    (r#"(SecondsAgo": )[\d.]+"#, "${1}0"),
    (r"(\d{4}-\d\d-\d\dT)?\d\d:\d\d:\d\d\.\d{3}Z?", "TIME"),
    (r"pid \d+ *", "pid PID "),
    (r"(172\.30\.0\.100):\d{4,5} on (\w+) *", "$1:PORT on $2 "),
    (r"(Generation |generation\x22: )\d+", "${1}1"),
    (r"tcx links|clsact filters", "KIND"),
    (r"(?m)^(WARN: socklb can run here).*", "$1"),
    (
        r"(?m)^(ok  |WARN)  conntrack .*\n( +Remedy: .*\n)?",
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
fn socklb(lab: &Lab, arguments: &str, code: i32) -> Result<String> {
    let mut command = lab.socklb(NodeA)?;
    command.args(arguments.split_whitespace());
    finish(command, code)
}

#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    let steady = VARYING.iter().fold(text.to_owned(), |text, (pattern, name)| {
        Regex::new(pattern).unwrap().replace_all(&text, *name).into()
    });
    expect_file![format!("{}/e2e/commands/expected/{name}", env!("CARGO_MANIFEST_DIR"))]
        .assert_eq(&steady);
}
