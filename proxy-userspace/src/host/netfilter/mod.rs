//! Reads the node's firewall from the kernel, so that no `nft` or `iptables` need be installed.

mod chain;
pub mod conflicts;
mod expressions;
mod legacy;
pub mod nftables;
mod walk;
mod xtables;

use std::io;

pub use self::{
    chain::{Chain, Ports},
    walk::{Firewall, Probe},
};

pub fn chains() -> io::Result<Vec<Chain>> {
    Ok(nftables::chains()?.into_iter().chain(legacy::chains()?).collect())
}
