//! The packet path's hooks: two programs on each chosen interface, each ahead of all others there.
//!
//! They go first in both directions, because another program may end the chain. Ours never do.

mod clsact;
mod hooks;
mod point;
mod shared;
mod tcx;

pub use self::{
    hooks::{Position, TcHooks, TcReport, position, try_on_loopback},
    point::{DIRECTIONS, Point, hook, programs},
    shared::SharedTcHooks,
    tcx::is_tcx_pin,
};
