//! Direct server return. The node that a request comes in by picks the backend, and wraps the packet
//! unchanged for that backend's node. That one unwraps and translates it, and answers the client.
//!
//! ```text
//! IP, from node to node | UDP | Wrapper | the client's packet
//! ```

mod expired;
mod fallback;
mod tail;
mod trials;
mod unwrap;
mod wrap;
mod wrapper;

pub use self::{
    expired::revive,
    fallback::{can_wrap, judge_retry, keeps, keeps_midstream, was_answered},
    trials::see_error,
    unwrap::{may_leave, meet},
    wrap::send,
    wrapper::may_be_wrapped,
};
