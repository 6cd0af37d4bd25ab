//! What this process may do to other processes' sockets, found by trying.

use std::fmt::{self, Display};

use super::abort;
use crate::host::descriptors::can_borrow;

/// How a socket is taken off a backend that has gone, best first. Each fallback holds its reason.
pub enum Means {
    Reconnect,
    Abort { no_reconnect: anyhow::Error },
    None { no_reconnect: anyhow::Error, no_abort: anyhow::Error },
}

impl Means {
    pub fn probe() -> Self {
        let Err(no_reconnect) = can_borrow("the agent") else { return Self::Reconnect };
        match abort::can_abort() {
            Ok(()) => Self::Abort { no_reconnect },
            Err(no_abort) => Self::None { no_reconnect, no_abort },
        }
    }

    pub fn can_reconnect(&self) -> bool {
        matches!(self, Self::Reconnect)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Reconnect => "reconnect",
            Self::Abort { .. } => "abort",
            Self::None { .. } => "none",
        }
    }
}

impl Display for Means {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const REMEDY: &str = "give it hostPID, CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
        match self {
            Self::Reconnect => f.write_str("a connected UDP socket is moved when its backend goes"),
            Self::Abort { no_reconnect } => write!(
                f,
                "a connected UDP socket gets ECONNABORTED when its backend goes, because {no_reconnect}; {REMEDY}"
            ),
            Self::None { no_reconnect, no_abort } => write!(
                f,
                "a pod's connected UDP socket stays with a backend that has gone, because {no_reconnect}, and {no_abort:#}; {REMEDY}"
            ),
        }
    }
}
