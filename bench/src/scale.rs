//! How much is measured, and for how long.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::{fleet::Fleet, stage::Contender};

pub struct Scale {
    pub name: &'static str,
    pub fleets: Vec<Fleet>,
    /// Where every kind of traffic is measured. The other sizes get only `connect()`.
    pub main_fleet: Fleet,
    /// The same for VXLAN, which needs each proxy started once more.
    pub overlay_fleet: Fleet,
    /// For one start, or one change.
    pub time_limit: Duration,
    pub starts: usize,
    pub changes: usize,
    /// A slow proxy's starts, or changes, are not repeated past this.
    pub repeat_for: Duration,
    pub events: usize,
    pub idle: Duration,
    pub rounds: usize,
    /// One contender's part of a round.
    pub turn: Duration,
    pub soak: Duration,
    /// How long a node is cut off. Kubernetes takes about 50 s to notice.
    pub outage: Duration,
    /// How many flows a busy node has.
    pub crowd: u32,
}

impl Scale {
    /// kube-proxy takes minutes to start at the main size, and far longer past it.
    pub fn tries(&self, contender: Contender, fleet: Fleet) -> bool {
        contender.is_socklb() || fleet.services <= self.main_fleet.services
    }

    /// Only nftables' start do other figures depend on, so it gets the most patience.
    pub fn start_limit(&self, contender: Contender) -> Duration {
        match contender {
            Contender::Nftables => self.time_limit,
            _ => self.time_limit.min(Duration::from_secs(120)),
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let (seconds, tens) = (Duration::from_secs, Fleet::of_tens);
        let large_service = Fleet { services: 1, backends: 5000 };
        let full = Self {
            name: "full",
            fleets: vec![tens(100), tens(1000), tens(10_000), tens(30_000), large_service],
            main_fleet: tens(10_000),
            overlay_fleet: tens(1000),
            time_limit: seconds(420),
            starts: 5,
            changes: 100,
            repeat_for: seconds(15),
            events: 1000,
            idle: seconds(12),
            rounds: 41,
            turn: Duration::from_millis(20),
            soak: seconds(600),
            outage: seconds(50),
            crowd: 200_000,
        };
        Ok(match name {
            "full" => full,
            "quick" => Self {
                name: "quick",
                fleets: vec![tens(100), tens(1000)],
                main_fleet: tens(1000),
                time_limit: seconds(60),
                starts: 3,
                repeat_for: seconds(4),
                idle: seconds(6),
                rounds: 25,
                soak: seconds(60),
                outage: seconds(10),
                ..full
            },
            "tiny" => Self {
                name: "tiny",
                fleets: vec![tens(10)],
                main_fleet: tens(10),
                overlay_fleet: tens(10),
                time_limit: seconds(60),
                starts: 1,
                changes: 2,
                events: 20,
                idle: seconds(1),
                rounds: 1,
                soak: seconds(2),
                outage: seconds(1),
                crowd: 1000,
                ..full
            },
            _ => bail!("there is no scale {name:?}; use `cargo xtask bench`"),
        })
    }
}
