//! Which source ports a translated flow may have.

use proxy_common::Interface;

use super::{
    conntrack::table::Claim,
    context::{self, PacketContext},
};
use crate::select::random_below;

/// With three quarters of the ports to one backend taken, all of these fail once in 100 million.
pub const TRIES: u32 = 64;
/// After these, a port is taken even if the backend may have it in TIME_WAIT.
const PATIENT_TRIES: u32 = 48;
const PRIVILEGED: u16 = Interface::FIRST_UNPRIVILEGED_PORT;

/// For a packet that may open a flow. UDP from the lower half is mostly a server's reply, as DNS's.
#[inline(always)]
pub fn is_privileged_clients(port: u16, is_udp: bool) -> bool {
    port < PRIVILEGED && (!is_udp || port >= PRIVILEGED / 2)
}

#[inline(always)]
pub fn first_choice(interface: &Interface, client_port: u16) -> u16 {
    if (1..PRIVILEGED).contains(&client_port) {
        client_port
    } else {
        interface.counterpart(client_port)
    }
}

/// As in netfilter, a privileged port gives way to another, which servers such as NFS's ask for.
#[inline(always)]
pub fn draw(client_port: u16) -> u16 {
    socklb_draw_port(client_port.into()) as u16
}

/// Global, so that it is verified once and not for each try.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_draw_port(client_port: u64) -> u64 {
    let Some(PacketContext { interface, .. }) = context::current() else { return 0 };
    let (first, count) = match client_port as u16 {
        1..512 => (1, 511),
        512..PRIVILEGED => (600, PRIVILEGED - 600),
        _ => (interface.first_port, interface.port_count),
    };
    first.wrapping_add(random_below(count.into()) as u16).into()
}

#[inline(always)]
pub fn claim_at(attempt: u32) -> Claim {
    if attempt < PATIENT_TRIES { Claim::Patient } else { Claim::Urgent }
}
