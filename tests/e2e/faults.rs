//! Ways to break a running agent or its node from outside.

use std::{fs, net::SocketAddr};

use anyhow::{Context as _, Result, ensure};
use lab::{Agent, Lab, Place::*, bpf};
use nix::{
    sys::{
        ptrace,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

use crate::{
    bpftool::{bpftool, hex, octets, table},
    fixture::*,
};

pub fn detach(lab: &Lab, hook: &str) -> Result<()> {
    bpftool(&lab[NodeA], &format!("link detach pinned {PIN_DIR}/hooks/{hook}")).map(drop)
}

pub fn interface_index(lab: &Lab, device: &str) -> Result<u32> {
    Ok(fs::read_to_string(lab[NodeA].path(&format!("/sys/class/net/{device}/ifindex")))?
        .trim()
        .parse()?)
}

/// Whether the kernel has tcx, by what the agent pinned.
pub fn uses_tcx(lab: &Lab) -> bool {
    lab[NodeA].path(&format!("{PIN_DIR}/interfaces")).exists()
}

/// Detaches the link, or else deletes the qdisc.
pub fn unhook(lab: &Lab, device: &str, direction: &str) -> Result<()> {
    if uses_tcx(lab) {
        bpftool(
            &lab[NodeA],
            &format!(
                "link detach pinned {PIN_DIR}/interfaces/{}-{direction}",
                interface_index(lab, device)?
            ),
        )
        .map(drop)
    } else {
        lab[NodeA].sh(&format!("tc qdisc del dev {device} clsact")).map(drop)
    }
}

/// Puts a program that ends the chain ahead of all others at the device's ingress.
pub fn shadow(lab: &Lab, device: &str) -> Result<()> {
    let path = format!("/sys/fs/bpf/shadow-{}", fastrand::u32(..));
    pin_foreign_program(lab, &path, Purpose::FILTER, &returning(0))?;
    if uses_tcx(lab) {
        let _entered = lab[NodeA].enter()?;
        bpf::attach_first_at_ingress(
            &bpf::open(&lab[NodeA].path(&path))?,
            interface_index(lab, device)?,
        )
    } else {
        lab[NodeA]
            .sh(&format!(
                "tc filter add dev {device} ingress prio 1 bpf direct-action pinned {path}"
            ))
            .map(drop)
    }
}

pub fn freeze_frontends(lab: &Lab) -> Result<()> {
    bpftool(&lab[NodeA], &format!("map freeze {}", table("frontends"))).map(drop)
}

pub fn set_pins_writable(lab: &Lab, writable: bool) -> Result<()> {
    lab[NodeA]
        .sh(&format!("mount -o remount,bind,{} /sys/fs/bpf", if writable { "rw" } else { "ro" }))
        .map(drop)
}

/// Damage to one TCP frontend's entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    Deleted,
    Redirected,
    EmptiedSet,
    AlteredBackend,
    /// A frontend on the next port, which no Service has.
    Foreign,
    /// Some frontend, not always this one, loses its bit in the prefilter.
    Filtered,
}

impl Damage {
    pub const ALL: [Self; 6] = [
        Self::Deleted,
        Self::Redirected,
        Self::EmptiedSet,
        Self::AlteredBackend,
        Self::Foreign,
        Self::Filtered,
    ];

    pub fn inflict(self, lab: &Lab, frontend: SocketAddr) -> Result<()> {
        let run = |arguments: String| bpftool(&lab[NodeA], &arguments);
        let endpoint = |port: u16, protocol: u16| {
            hex(&[
                &octets(frontend.ip())[..],
                &port.to_ne_bytes(),
                &protocol.to_ne_bytes(),
                &[0; 4],
            ]
            .concat())
        };
        let word = |number: &serde_json::Value| Some(hex(&(number.as_u64()? as u32).to_ne_bytes()));
        let lookup = |name, key: &str| {
            anyhow::Ok(
                run(format!("map lookup {} key {key}", table(name)))?["formatted"]["value"].take(),
            )
        };
        let update = |name, key: &str, value: &str| {
            run(format!("map update {} key {key} value {value}", table(name)))
        };

        let key = endpoint(frontend.port(), 6);
        let index = word(&lookup("frontends", &key)?).context("no such frontend")?;
        match self {
            Self::Deleted => run(format!("map delete {} key {key}", table("frontends"))),
            Self::Redirected => update("frontends", &key, "0 0 0 0"),
            Self::EmptiedSet => update("sets", &index, &hex(&[0; 48])),
            Self::AlteredBackend => {
                let offset =
                    word(&lookup("sets", &index)?["eligible"]["offset"]).context("no such set")?;
                update("backends", &offset, &endpoint(1, 0))
            }
            Self::Filtered => {
                let filter = bpf::open(&lab[NodeA].path(&format!("{PIN_DIR}/current/marks")))?;
                let word = (0..)
                    .map_while(|at| Some((at, bpf::element(&filter, at).ok()?)))
                    .find(|(_, it)| *it != [0]);
                update(
                    "marks",
                    &hex(&word.context("no bit is set")?.0.to_ne_bytes()),
                    &hex(&[0; 8]),
                )
            }
            Self::Foreign => update("frontends", &endpoint(frontend.port() + 1, 6), &index),
        }
        .map(drop)
    }
}

/// Drops every packet of the agent's present connections to the API server, and no new one's.
pub fn black_hole_connections(lab: &Lab) -> Result<()> {
    let sockets = fs::read_to_string(format!("/proc/{}/net/tcp", lab[NodeA].pid()))?;
    let rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let to_api = format!(":{:04X}", lab::Api::address().port());
    let ports: Vec<_> = rows
        .filter(|row| row[2].ends_with(&to_api) && row[3] == "01")
        .map(|row| format!("0x{}", &row[1][9..]))
        .collect();
    ensure!(!ports.is_empty(), "the agent has no connection");
    let ports = ports.join(",");
    let script = format!(
        "nft -f - <<END
         add table inet hole
         add chain inet hole in {{ type filter hook input priority 0; }}
         add chain inet hole out {{ type filter hook output priority 0; }}
         add rule inet hole in iifname br0 tcp sport {{ {ports} }} drop
         add rule inet hole out oifname br0 tcp dport {{ {ports} }} drop\nEND"
    );
    lab[Control].sh(&script).map(drop)
}

/// One thread of the agent, held by ptrace while the others run on.
pub struct Held(Pid);

impl Held {
    pub fn thread(agent: &Agent, name: &str) -> Result<Self> {
        let thread = thread_id(agent, name)?;
        ptrace::seize(thread, ptrace::Options::empty())?;
        ptrace::interrupt(thread)?;
        waitpid(thread, Some(WaitPidFlag::__WALL))?;
        Ok(Self(thread))
    }

    /// Lets it go with an error from the `epoll_wait` that it was in, on which tokio panics.
    #[cfg(target_arch = "x86_64")]
    pub fn fail_its_event_loop(self) -> Result<()> {
        let mut registers = ptrace::getregs(self.0)?;
        ensure!(
            [libc::SYS_epoll_wait, libc::SYS_epoll_pwait].contains(&(registers.orig_rax as i64)),
            "it is busy"
        );
        (registers.rax, registers.orig_rax) = (-libc::EBADF as u64, u64::MAX);
        Ok(ptrace::setregs(self.0, registers)?)
    }

    /// Waits for the whole process to end. Its parent hears of that only once we have.
    pub fn await_exit(self, limit: std::time::Duration) -> Result<()> {
        lab::eventually("the watchdog", limit, || {
            let status = waitpid(self.0, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG))?;
            ensure!(matches!(status, WaitStatus::Exited(..)), "{status:?}");
            Ok(())
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if ptrace::detach(self.0, None).is_err() {
            let _ = waitpid(self.0, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG));
        }
    }
}

/// What another tool's program is loaded for: a program type and an attach type.
#[derive(Clone, Copy)]
pub struct Purpose(u32, u32);

impl Purpose {
    pub const CONNECT4: Self = Self(18, 10);
    pub const CONNECT6: Self = Self(18, 11);
    pub const SOCK_OPS: Self = Self(13, 3);
    pub const FILTER: Self = Self(3, 0);
}

/// `r0 = verdict; exit`
pub fn returning(verdict: i32) -> [u64; 2] {
    [0xb7 | u64::from(verdict as u32) << 32, 0x95]
}

/// Pins another tool's program at `path` on node-a.
pub fn pin_foreign_program(
    lab: &Lab,
    path: &str,
    Purpose(kind, point): Purpose,
    code: &[u64],
) -> Result<()> {
    let mut attr = [
        u64::from(kind) | (code.len() as u64) << 32,
        code.as_ptr() as u64,
        c"MIT".as_ptr() as u64,
        0,
        0,
        0,
        0,
        0,
        u64::from(point) << 32,
    ];
    bpf::pin(&bpf::load(&mut attr)?, &lab[NodeA].path(path))
}

pub fn thread_id(agent: &Agent, name: &str) -> Result<Pid> {
    let mut tasks = fs::read_dir(format!("/proc/{}/task", agent.pid()))?.flatten();
    let named = tasks.find(|task| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
    });
    Ok(Pid::from_raw(named.context("no such thread")?.file_name().to_string_lossy().parse()?))
}
