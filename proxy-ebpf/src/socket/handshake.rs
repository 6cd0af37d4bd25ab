//! Follows the handshakes of the TCP sockets that the connect hook has translated.

use core::ptr::{self, read_volatile};

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG,
        BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB,
        BPF_TCP_CLOSE, BPF_TCP_SYN_SENT, bpf_sock_ops,
    },
    helpers::generated::{bpf_get_socket_cookie, bpf_sk_storage_get, bpf_sock_ops_cb_flags_set},
    macros::sock_ops,
    programs::SockOpsContext,
};
use proxy_common::{Address, Backend, Clients, Outcome, Peer};
use zerocopy::transmute;

use super::{context::V4_MAPPED_PREFIX, peer_cache};
use crate::{
    maps::{self, SharedSet},
    observe::{self, Event, Subject},
    watch::{self, choices},
    words,
};

/// They are never cleared: all of a socket's programs share these flags, and another may need them.
/// An open connection costs a call only when it changes state or times out.
const CALLBACKS: u32 = BPF_SOCK_OPS_RTO_CB_FLAG | BPF_SOCK_OPS_STATE_CB_FLAG;

/// Reads one field of the context, at its own width as the verifier requires.
macro_rules! field {
    ($ops:expr, $($path:tt)+) => {
        // SAFETY: the kernel passed a valid context.
        unsafe { read_volatile(&raw const (*$ops).$($path)+) }
    };
}

#[sock_ops]
fn socklb_sockops(context: SockOpsContext) -> u32 {
    let ops = context.ops;
    if let Some(event) = event(ops)
        && (observe::is_on() || watch::is_on())
        && let Some(peer) = peer(ops)
    {
        if event == Event::Sent {
            let flags = field!(ops, bpf_sock_ops_cb_flags) | CALLBACKS;
            // SAFETY: the helper takes this context.
            unsafe { bpf_sock_ops_cb_flags_set(ops, flags as i32) };
        }
        if observe::is_on() {
            Subject::tcp(&peer.backend).saw(event, client(ops, &peer.backend));
        }
        if let Some(outcome) = event.outcome().filter(|_| watch::is_on()) {
            report(ops, peer, outcome);
        }
    }
    // With this, the kernel uses whatever another program has replied.
    1
}

#[inline(always)]
fn event(ops: *mut bpf_sock_ops) -> Option<Event> {
    match field!(ops, op) {
        BPF_SOCK_OPS_TCP_CONNECT_CB => Some(Event::Sent),
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => Some(Event::Answered),
        BPF_SOCK_OPS_RTO_CB if field!(ops, state) == BPF_TCP_SYN_SENT => {
            Some(if field!(ops, total_retrans) <= 1 { Event::TimedOut } else { Event::Repeated })
        }
        BPF_SOCK_OPS_STATE_CB
            if field!(ops, __bindgen_anon_1.args[0]) == BPF_TCP_SYN_SENT
                && field!(ops, __bindgen_anon_1.args[1]) == BPF_TCP_CLOSE =>
        {
            // The only segment that ends a handshake is a reset.
            if field!(ops, segs_in) != 0 {
                return Some(Event::Refused);
            }
            (field!(ops, total_retrans) == 0).then_some(Event::Abandoned)
        }
        _ => None,
    }
}

/// `None` unless the socket's last connect was translated.
#[inline(always)]
fn peer(ops: *mut bpf_sock_ops) -> Option<&'static Peer> {
    // SAFETY: the helper takes this context.
    let cached = peer_cache::held(unsafe { bpf_get_socket_cookie(ops.cast()) });
    let peer = match cached {
        Some(peer) => peer,
        None => {
            let socket = ptr::NonNull::new(field!(ops, __bindgen_anon_2.sk))?.as_ptr();
            let peers = ptr::from_ref(&maps::peers).cast_mut();
            // SAFETY: the result is null or the socket's storage, which the socket's lock guards.
            unsafe {
                bpf_sk_storage_get(peers.cast(), socket.cast(), ptr::null_mut(), 0)
                    .cast::<Peer>()
                    .as_mut()?
            }
        }
    };
    (peer.backend.port != 0).then_some(peer)
}

/// Only the end of an address tells clients apart.
#[inline(always)]
fn client(ops: *mut bpf_sock_ops, backend: &Backend) -> Clients {
    let (v4, v6) = (field!(ops, local_ip4), field!(ops, local_ip6[3]));
    let address: Address = transmute!([0, 0, 0, if backend.address.is_v4() { v4 } else { v6 }]);
    Clients::at(&address)
}

#[inline(always)]
fn report(ops: *mut bpf_sock_ops, peer: &Peer, outcome: Outcome) {
    // An ICMP error ends a handshake in the same way, and the TC hooks have reported that.
    let last = choices::last(&peer.backend, peer.frontend.protocol);
    if outcome == Outcome::Abandoned && last.is_some_and(|choice| choice.has_just_failed()) {
        return;
    }
    let set = SharedSet::dialled(&words::copy(&peer.frontend), || true);
    let v4 = [0, 0, V4_MAPPED_PREFIX, field!(ops, local_ip4)];
    let v6 = [
        field!(ops, local_ip6[0]),
        field!(ops, local_ip6[1]),
        field!(ops, local_ip6[2]),
        field!(ops, local_ip6[3]),
    ];
    let port = field!(ops, local_port) as u16;
    watch::report(|decision| {
        words::transfer(&peer.frontend, &mut decision.frontend);
        words::transfer(&peer.backend, &mut decision.backend);
        decision.client = transmute!(if peer.backend.address.is_v4() { v4 } else { v6 });
        (decision.client_port, decision.origin, decision.outcome) = (port, 0, outcome as u16);
        decision.service_port = set.map_or(0, SharedSet::service_port);
    });
}
