//! The socket path: cgroup hooks that turn a frontend into a backend on the way out, and back
//! again whenever the application asks who its peer is.

mod context;
mod handshake;
mod peer_cache;
mod pod;
mod reverse_nat;

use aya_ebpf::{
    helpers::generated::bpf_get_socket_cookie,
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use proxy_common::{
    Address, Backend, Clients, Counter, Family, Frontend, Outcome, Protocol, SocketAddress,
};

use self::context::SocketContext;
use crate::{
    maps::{self, SharedSet},
    observe,
    select::{self, Client},
    watch, words,
};

const PROCEED: i32 = 1;
/// Only ever for the agent's own call. It gives EPERM, on which kernel NFS clients spin.
const REJECT: i32 = 0;

macro_rules! hooks {
    ($($name:ident: $point:ident $(if $check:ident)? => $step:ident($family:ident),)*) => {$(
        #[cgroup_sock_addr($point)]
        fn $name(context: SockAddrContext) -> i32 {
            let ctx = SocketContext::new(&context, Family::$family);
            $(if !$check(&ctx) {
                return REJECT;
            })?
            $step(&ctx);
            PROCEED
        }
    )*};
}

hooks! {
    socklb_connect4: connect4 if may_connect => connect(V4),
    socklb_connect6: connect6 if may_connect => connect(V6),
    socklb_sendmsg4: sendmsg4 => send(V4),
    socklb_sendmsg6: sendmsg6 => send(V6),
    socklb_recvmsg4: recvmsg4 => receive(V4),
    socklb_recvmsg6: recvmsg6 => receive(V6),
    socklb_getpeer4: getpeername4 => name_peer(V4),
    socklb_getpeer6: getpeername6 => name_peer(V6),
}

#[cgroup_sock(sock_release)]
fn socklb_release(context: SockContext) -> i32 {
    // SAFETY: the kernel passed a valid context, which the helper takes.
    unsafe {
        let protocol = core::ptr::read_volatile(&raw const (*context.sock).protocol);
        if protocol == Protocol::Udp as u32 {
            let _ = maps::udp_sockets.remove(bpf_get_socket_cookie(context.sock.cast()));
        } else if protocol == Protocol::Tcp as u32 {
            peer_cache::leave(bpf_get_socket_cookie(context.sock.cast()));
        }
    }
    PROCEED
}

/// Where a call goes.
enum Decided {
    /// It is for no Service.
    Untouched,
    /// To the packet path, as the application sent it.
    Deferred,
    To(Backend),
    NoBackend,
}

/// UDP rebinding: the agent moves a socket by connecting it again. Its address is replaced here by
/// what the application dialled last, so that it cannot undo a connect or disconnect that raced it.
#[inline(always)]
fn may_connect(ctx: &SocketContext) -> bool {
    if !ctx.is_being_rebound() || !ctx.is_by_agent() {
        return true;
    }
    if let Some(dialled) = reverse_nat::last_dialled(ctx) {
        ctx.set_remote(&dialled.dialled());
    }
    ctx.is_connected()
}

#[inline(always)]
fn connect(ctx: &SocketContext) {
    let Some(protocol) = ctx.protocol() else { return };
    let dialled = ctx.remote();
    let frontend = Frontend::new(dialled.address, dialled.port, protocol);
    if protocol == Protocol::Udp {
        reverse_nat::search_routes(ctx, &dialled, true);
    }
    let target = match decide(ctx, &frontend) {
        // No reverse NAT, so that getpeername shows the agent where its canary went.
        Decided::To(backend) if frontend == Frontend::CANARY => {
            ctx.identify_host();
            backend
        }
        Decided::To(backend) => {
            maps::count(Counter::Translated);
            reverse_nat::remember_peer(ctx, &frontend, &backend);
            observe::chosen(&frontend, &backend, Clients::NONE);
            backend
        }
        Decided::NoBackend if protocol == Protocol::Tcp => {
            maps::count(Counter::Refused);
            reverse_nat::forget_peer(ctx, &frontend);
            closed_port(&dialled.address)
        }
        // UDP is not refused that way: connected to loopback, it would keep 127.0.0.1 as its source.
        Decided::NoBackend | Decided::Untouched | Decided::Deferred => {
            return reverse_nat::forget_peer(ctx, &frontend);
        }
    };
    ctx.set_remote(&target);
}

#[inline(always)]
fn send(ctx: &SocketContext) {
    if ctx.protocol() != Some(Protocol::Udp) {
        return;
    }
    let dialled = ctx.remote();
    let frontend = Frontend::new(dialled.address, dialled.port, Protocol::Udp);
    // A connected socket hears only its peer, so naming that peer again must lead to it. The kernel
    // itself names it, on every `send` of an IPv4-mapped socket.
    if ctx.is_connected_to(&dialled) {
        return;
    }
    reverse_nat::search_routes(ctx, &dialled, true);
    let backend = match reverse_nat::connected_peer(ctx).filter(|peer| peer.frontend == frontend) {
        Some(peer) => peer.backend,
        None => {
            let backend = match decide(ctx, &frontend) {
                Decided::To(backend) => backend,
                // An identity mapping, which keeps it with its flow if its pod changes paths.
                Decided::Deferred if pod::paths_may_change() => dialled,
                _ => return,
            };
            reverse_nat::remember_route(ctx, &frontend, &backend);
            backend
        }
    };
    if backend != dialled {
        maps::count(Counter::Translated);
        observe::chosen(&frontend, &backend, Clients::NONE);
        ctx.set_remote(&backend);
    }
}

#[inline(always)]
fn decide(ctx: &SocketContext, frontend: &Frontend) -> Decided {
    let Some(set) = SharedSet::dialled(frontend, || ctx.is_from_host()) else {
        return Decided::Untouched;
    };
    let (outcome, backend) = judge(ctx, frontend, set);
    if frontend.port != Frontend::CANARY.port && watch::is_on() {
        watch::report_call(ctx.netns_cookie(), |decision| {
            (decision.frontend, decision.backend) = (*frontend, backend);
            (decision.client, decision.client_port) = (Address::ANY_V6, 0);
            (decision.service_port, decision.outcome) = (set.service_port(), outcome as u16);
            decision.origin = context::process() as u32;
        });
    }
    match outcome {
        Outcome::Translated => Decided::To(backend),
        Outcome::Deferred => Decided::Deferred,
        _ => Decided::NoBackend,
    }
}

/// Applies source ranges, UDP stickiness, the pod's path and then selection. With no backend, it
/// returns the frontend.
#[inline(always)]
fn judge(ctx: &SocketContext, frontend: &Frontend, set: SharedSet) -> (Outcome, Backend) {
    let without = |outcome| (outcome, frontend.dialled());
    let is_pod = frontend.port != Frontend::CANARY.port && !ctx.is_from_host();
    // A pod's source address is not known yet. The hook on its interface will see it.
    if is_pod && set.sources().count != 0 {
        return without(Outcome::Deferred);
    }
    if set.sources().count != 0
        && !host_source(ctx, frontend).is_some_and(|source| select::admits(set.sources(), &source))
    {
        return without(Outcome::OutsideSourceRanges);
    }
    if frontend.is_udp()
        && let Some(backend) = earlier_backend(ctx, frontend)
    {
        // A pod may have sent its first datagram before it was found to have no packet path.
        if backend == frontend.dialled() && (!is_pod || is_served_untranslated(ctx, frontend)) {
            return without(Outcome::Deferred);
        }
        if select::contains(set.serving(), &backend) {
            return (Outcome::Translated, backend);
        }
    }
    // After stickiness, so that a UDP socket keeps its backend when its pod changes paths.
    if is_pod && pod::takes_packet_path(ctx, set) {
        return without(Outcome::Deferred);
    }
    select::choose(set, set.eligible(), set.balance(), || Client::Namespace(ctx.netns_cookie()))
        .map_or(
            without(if frontend.is_udp() { Outcome::NoBackend } else { Outcome::Refused }),
            |backend| (Outcome::Translated, words::copy(backend)),
        )
}

/// The source address that the node would dial `frontend` from.
#[inline(always)]
fn host_source(ctx: &SocketContext, frontend: &Frontend) -> Option<Address> {
    // As in kube-proxy, the frontend's own address counts as the node's.
    let bound = ctx.bound_address(&frontend.address).filter(|bound| *bound != frontend.address);
    bound.or_else(|| maps::node_address_like(&frontend.address))
}

#[inline(always)]
fn receive(ctx: &SocketContext) {
    let source = ctx.remote();
    reverse_nat::search_routes(ctx, &source, false);
    let dialled = match reverse_nat::connected_peer(ctx) {
        Some(peer) if peer.backend == source => Some(peer.frontend.dialled()),
        _ => reverse_nat::dialled_to_reach(ctx, &source),
    };
    if let Some(dialled) = dialled {
        return ctx.set_remote(&dialled);
    }
    // Record an identity mapping, so that what is sent back is not balanced here.
    let frontend = Frontend::new(source.address, source.port, Protocol::Udp);
    if !ctx.is_connected() && is_open_flow(ctx, &frontend) {
        reverse_nat::remember_route(ctx, &frontend, &source);
    }
}

/// Whether `source` is a frontend to which the socket must go on sending untranslated: because a
/// process on a node sends from that address and port, or the packet path has the flow.
#[inline(always)]
fn is_open_flow(ctx: &SocketContext, source: &Frontend) -> bool {
    if SharedSet::of(source).is_none() {
        return SharedSet::of_node_port(source, || ctx.is_from_host()).is_some();
    }
    // With no packet path, a ClusterIP's datagram is from a flow of kube-proxy's, which will end.
    if ctx.is_from_host() { is_no_cluster_ip(source) } else { is_served_untranslated(ctx, source) }
}

/// Whether a pod's datagram for `frontend` gets anywhere as it is.
#[inline(always)]
fn is_served_untranslated(ctx: &SocketContext, frontend: &Frontend) -> bool {
    is_no_cluster_ip(frontend) || !pod::lacks_packet_path(ctx)
}

#[inline(always)]
fn is_no_cluster_ip(frontend: &Frontend) -> bool {
    maps::settings().is_some_and(|settings| settings.rules_out_cluster_ip(&frontend.address))
}

#[inline(always)]
fn name_peer(ctx: &SocketContext) {
    if let Some(peer) = reverse_nat::peer(ctx).filter(|peer| peer.backend == ctx.remote()) {
        ctx.set_remote(&peer.frontend.dialled());
    }
}

/// The backend that this UDP socket already uses for `frontend`.
#[inline(always)]
fn earlier_backend(ctx: &SocketContext, frontend: &Frontend) -> Option<Backend> {
    match reverse_nat::connected_peer(ctx) {
        Some(peer) if peer.frontend == *frontend => Some(peer.backend),
        _ => reverse_nat::route_backend(ctx, &frontend.dialled()),
    }
}

/// Nothing can listen on port 0, so TCP gets ECONNREFUSED. Before 6.1 a hook cannot set an errno.
#[inline(always)]
fn closed_port(like: &Address) -> SocketAddress {
    SocketAddress::new(if like.is_v4() { Address::LOOPBACK_V4 } else { Address::LOOPBACK_V6 }, 0)
}
