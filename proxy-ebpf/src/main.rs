//! socklb's programs. The hooks are in [`socket`] and [`packet`]; [`select`] picks the backend for both.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, stmt_expr_attributes)]

mod clock;
mod log;
mod maps;
mod observe;
mod order;
mod packet;
mod select;
mod socket;
mod watch;
mod words;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
