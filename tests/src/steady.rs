//! Steady traffic, in which no client waits for another.

use std::{
    io,
    sync::{Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

/// One connection or lookup.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub began: Instant,
    pub took: Duration,
    pub failure: Option<io::ErrorKind>,
}

/// The attempts that have ended.
#[derive(Default)]
pub struct Attempts(Mutex<Vec<Attempt>>);

impl Attempts {
    pub fn all(&self) -> Vec<Attempt> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn failed(&self) -> Vec<Attempt> {
        self.all().into_iter().filter(|attempt| attempt.failure.is_some()).collect()
    }
}

/// Begins `attempt` once in each `interval` while `work` runs, and then waits for all to end.
pub fn steadily<T, A>(
    interval: Duration,
    attempt: impl Fn() -> io::Result<A> + Sync,
    work: impl FnOnce(&Attempts) -> Result<T>,
) -> Result<(T, Attempts)> {
    let attempts = Attempts::default();
    let once = &|| {
        let began = Instant::now();
        let failure = attempt().err().map(|error| error.kind());
        let ended = Attempt { began, took: began.elapsed(), failure };
        attempts.0.lock().unwrap_or_else(PoisonError::into_inner).push(ended);
    };
    let worked = thread::scope(|scope| {
        let (_running, stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut next = Instant::now();
            while stopped.recv_timeout(next.saturating_duration_since(Instant::now()))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                scope.spawn(once);
                next = Instant::now().max(next + interval);
            }
        });
        work(&attempts)
    });
    Ok((worked?, attempts))
}
