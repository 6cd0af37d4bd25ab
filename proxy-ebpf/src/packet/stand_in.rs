//! A tcx chain may hold a program only once, so ours cannot be moved to the front with no gap. These
//! take its place there for a moment, and only pass each packet on to it.

use aya_ebpf::{
    btf_maps::ProgramArray,
    macros::{btf_map, classifier},
    programs::TcContext,
};
use proxy_common::Direction;

use super::action::Action;

/// By [`Direction`].
#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static principals: ProgramArray<3> = ProgramArray::new();

#[inline(always)]
fn pass_on(context: &TcContext, direction: Direction) -> i32 {
    // SAFETY: nothing is held.
    unsafe { principals.tail_call(context, direction as u32) };
    Action::Next as i32
}

#[classifier]
fn socklb_for_in(context: TcContext) -> i32 {
    pass_on(&context, Direction::Ingress)
}

#[classifier]
fn socklb_for_out(context: TcContext) -> i32 {
    pass_on(&context, Direction::Egress)
}
