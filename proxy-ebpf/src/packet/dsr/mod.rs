//! Direct server return. The node that a request comes in by picks the backend, and wraps the packet
//! unchanged for that backend's node. That one unwraps and translates it, and answers the client.
//!
//! ```text
//! IP, from node to node | UDP | Wrapper | the client's packet
//! ```

mod tail;
mod trials;
mod unwrap;
mod wrap;
mod wrapper;

pub use self::{
    trials::{can_wrap, judge_retry, keeps, see_error, was_answered},
    unwrap::{may_leave, meet},
    wrap::send,
    wrapper::may_be_wrapped,
};
