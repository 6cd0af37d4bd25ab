//! Every fault in a seeded order, amid churn and API restarts, judged by real connections.
//!
//! By default each fault comes once. SOCKLB_CHAOS_SECONDS makes it go on, and SOCKLB_CHAOS_SEED
//! changes the order.

mod menu;
mod world;

use std::{
    collections::BTreeMap,
    env, thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::Place::NodeA;

use self::{
    menu::{FAULTS, FLAGS, Stage},
    world::World,
};
use crate::fixture::*;

/// The longest bound of any one fault: that of a dead watch.
const WRONG_WHILE_GREEN: Duration = Duration::from_secs(15);

type Repairs = BTreeMap<String, Vec<Duration>>;

fn setting(name: &str, default: u64) -> Result<u64> {
    env::var(name).map_or(Ok(default), |text| {
        text.parse().with_context(|| format!("{name} must be a whole number"))
    })
}

fn inflict_faults(stage: &mut Stage, seed: u64, period: Duration) -> Result<Repairs> {
    let (start, mut random, mut repairs) =
        (Instant::now(), fastrand::Rng::with_seed(seed), Repairs::new());
    for round in 0.. {
        let mut faults = Vec::from_iter(FAULTS);
        random.shuffle(&mut faults);
        for fault in faults {
            if round > 0 && start.elapsed() > period {
                return Ok(repairs);
            }
            // Out of step with the agent's own timers.
            thread::sleep(Duration::from_millis(random.u64(..700)));
            let amid_outage = fault.needs_no_api && random.u8(..5) == 0;
            if amid_outage {
                stage.lab.stop_api_server()?;
            }
            let took = stage
                .suffer(fault, amid_outage)
                .with_context(|| format!("{} (seed {seed})", fault.name))?;
            ensure!(
                fault.bound.is_none_or(|bound| took <= bound),
                "{} took {took:?} (seed {seed})",
                fault.name
            );
            repairs
                .entry(format!("{}{}", fault.name, if amid_outage { ", API down" } else { "" }))
                .or_default()
                .push(took);
        }
    }
    unreachable!()
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn traffic_is_never_long_wrong_while_readyz_is_green() -> Result<()> {
    let (seed, period) =
        (setting("SOCKLB_CHAOS_SEED", 1)?, seconds(setting("SOCKLB_CHAOS_SECONDS", 0)?));
    in_lab(|lab| {
        let world = World::create(lab)?;
        let mut stage = Stage { lab, world: &world, agent: lab.start_agent(NodeA, FLAGS)? };
        let (repairs, observed) = thread::scope(|scope| {
            let (changer, client) =
                (scope.spawn(|| world.keep_changing()), scope.spawn(|| world.observe()));
            // Also if a fault panics.
            let stop = world.stop_on_drop();
            let repairs = inflict_faults(&mut stage, seed, period);
            drop(stop);
            changer.join().unwrap();
            // The client's error comes first, since the faults cannot be judged without it.
            let observed = client.join().unwrap()?;
            anyhow::Ok((repairs?, observed))
        })?;

        println!(
            "\n  seed {seed}: {} connections, {} changes",
            observed.connections,
            world.changes()
        );
        println!(
            "  {:<44} {:>5} {:>10} {:>10}",
            "time to repair", "times", "median ms", "worst ms"
        );
        for (name, mut times) in repairs {
            times.sort();
            let (median, worst) =
                (times[times.len() / 2].as_millis(), times[times.len() - 1].as_millis());
            println!("  {name:<44} {:>5} {median:>10} {worst:>10}", times.len());
        }
        println!(
            "  longest wrong while /readyz was green: {} ms",
            observed.longest_wrong_while_green.as_millis()
        );
        // A dead watch is wrong for seconds, so a client that sees less is blind.
        assert!((seconds(1)..=WRONG_WHILE_GREEN).contains(&observed.longest_wrong_while_green));
        Ok(())
    })
}
