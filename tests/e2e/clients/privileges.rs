//! Agents and commands with fewer privileges than the lab's root.

use std::{os::unix::process::CommandExt as _, process::Command};

use anyhow::Result;
use lab::{Agent, Lab, Place::NodeA};

pub const NET_BROADCAST: u32 = 11;
pub const READ_ANY_DIRECTORY: [u32; 2] = [1, 2];
pub const SYS_PTRACE: u32 = 19;
pub const SYS_ADMIN: u32 = 21;

pub fn without(mut command: Command, capabilities: &'static [u32]) -> Command {
    // SAFETY: these are only system calls.
    unsafe {
        command.pre_exec(move || {
            for &capability in capabilities {
                libc::prctl(libc::PR_CAPBSET_DROP, libc::c_ulong::from(capability));
            }
            Ok(())
        })
    };
    command
}

pub fn start_without<'a>(lab: &'a Lab, capabilities: &'static [u32]) -> Result<Agent<'a>> {
    let command = without(lab.agent_command(NodeA, &[])?, capabilities);
    let mut agent = lab.spawn_agent_as(NodeA, command)?;
    agent.await_ready().map(|()| agent)
}
