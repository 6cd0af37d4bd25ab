//! The verifier removes the code that it finds no path to. Those of Linux 5.10 and 6.1 can overlook a
//! path, and the program then loads and does the wrong thing.

use std::{collections::BTreeMap, fs, os::fd::AsFd as _, time::Instant};

use anyhow::{Result, bail, ensure};
use aya::programs::Program;

use super::Object;

/// How often each program has each line.
fn kept_lines() -> Result<BTreeMap<String, u32>> {
    let mut kept = BTreeMap::new();
    for (name, program) in Object::load()?.ebpf.programs_mut() {
        let began = Instant::now();
        match program {
            Program::SchedClassifier(it) => it.load()?,
            Program::CgroupSockAddr(it) => it.load()?,
            Program::CgroupSock(it) => it.load()?,
            Program::SockOps(it) => it.load()?,
            _ => bail!("{name} is of a new kind"),
        }
        let steps = program.info()?.verified_instruction_count();
        println!("  {name}: verified in {:.1?}, and {steps:?} steps", began.elapsed());
        for [_, file, _, place] in lab::bpf::lines(program.fd()?.as_fd())? {
            let line =
                format!("{name}: line {}, column {} of file {file}", place >> 10, place % 1024);
            *kept.entry(line).or_default() += 1;
        }
    }
    Ok(kept)
}

#[test]
#[ignore = "`cargo xtask vm` runs it on this machine, and then in the guest"]
fn a_guests_verifier_removes_no_code_that_this_machines_keeps() -> Result<()> {
    let (kept, file) = (kept_lines()?, lab::built(lab::KEPT_LINES_VARIABLE)?);
    ensure!(kept.len() > 1000, "the programs have no line numbers");
    if lab::guest::certificate().is_none() {
        return Ok(fs::write(file, serde_json::to_vec(&kept)?)?);
    }
    let mut removed: BTreeMap<String, u32> = serde_json::from_slice(&fs::read(file)?)?;
    removed.retain(|line, count| kept.get(line).is_none_or(|kept| kept < count));
    ensure!(removed.is_empty(), "this kernel has removed {removed:#?}");
    Ok(())
}
