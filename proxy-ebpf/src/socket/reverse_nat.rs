//! Reverse NAT: what a socket dialled, so that `recvmsg` and `getpeername` can show it again.
//!
//! It lives in socket storage or the [`peer_cache`], so it lasts as long as the socket and nothing
//! can evict it. The kernel holds the socket's lock around these hooks.

use core::ptr::write_volatile;

use aya_ebpf::{bindings::BPF_ANY, btf_maps::SkStorage};

use proxy_common::{
    Backend, ConnectedUdp, Counter, Frontend, Peer, Protocol, Route, Routes, SocketAddress,
};

use super::{
    context::{self, SocketContext},
    peer_cache,
};
use crate::{maps, words};

#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the storage is the socket's, not the context's")]
fn existing<'a, T>(storage: &SkStorage<T>, ctx: &'a SocketContext) -> Option<&'a mut T> {
    // SAFETY: the pointer is null or the socket's storage, which the socket's lock guards. No
    // caller in this file holds two references to it.
    unsafe { storage.get_ptr_mut(ctx.context).as_mut() }
}

#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the storage is the socket's, not the context's")]
fn created<'a, T>(storage: &SkStorage<T>, ctx: &'a SocketContext) -> Option<&'a mut T> {
    // SAFETY: as in `existing`. New storage is zeroed, which is a valid `Peer` or `Routes`.
    let value = unsafe { storage.get_or_insert_ptr_mut(ctx.context, None).as_mut() };
    if value.is_none() {
        maps::count(Counter::Forgotten);
    }
    value
}

/// What the socket last dialled, if it has ever been translated or moved.
#[inline(always)]
pub fn last_dialled(ctx: &SocketContext) -> Option<Frontend> {
    existing(&maps::peers, ctx).map(|peer| peer.frontend)
}

/// The cache comes first, since storage may be left from an earlier connect.
#[inline(always)]
fn recorded<'a>(ctx: &'a SocketContext) -> Option<&'a mut Peer> {
    let is_tcp = ctx.protocol() == Some(Protocol::Tcp);
    let cached = if is_tcp { peer_cache::held(ctx.socket_cookie()) } else { None };
    if cached.is_some() { cached } else { existing(&maps::peers, ctx) }
}

#[inline(always)]
fn translated(peer: Option<&mut Peer>) -> Option<Peer> {
    // No socket has a peer on port 0.
    peer.filter(|peer| peer.backend.port != 0).map(|peer| words::copy(peer))
}

/// `None` unless its last connect was translated.
#[inline(always)]
pub fn peer(ctx: &SocketContext) -> Option<Peer> {
    translated(recorded(ctx))
}

/// The peer of a UDP socket. No hook sees it disconnect, so its state is asked each time.
#[inline(always)]
pub fn connected_peer(ctx: &SocketContext) -> Option<Peer> {
    if ctx.is_connected() { translated(existing(&maps::peers, ctx)) } else { None }
}

#[inline(always)]
pub fn remember_peer(ctx: &SocketContext, frontend: &Frontend, backend: &Backend) {
    let cached = if frontend.is_udp() { None } else { peer_cache::take(ctx.socket_cookie()) };
    let Some(peer) = (if cached.is_some() { cached } else { created(&maps::peers, ctx) }) else {
        return;
    };
    *peer = Peer { frontend: *frontend, backend: *backend };
    if frontend.is_udp() {
        let record = ConnectedUdp { peer: *peer, process: context::process() };
        if maps::udp_sockets.insert(ctx.socket_cookie(), record, BPF_ANY.into()).is_err() {
            maps::count(Counter::Forgotten);
        }
    }
}

/// Notes a connect that was not translated. Most sockets have no storage, and are given none.
#[inline(always)]
pub fn forget_peer(ctx: &SocketContext, dialled: &Frontend) {
    let is_watched = dialled.is_udp() && ctx.is_being_rebound();
    if let Some(peer) = if is_watched { created(&maps::peers, ctx) } else { recorded(ctx) } {
        (peer.frontend, peer.backend.port) = (*dialled, 0);
        if dialled.is_udp() {
            let _ = maps::udp_sockets.remove(ctx.socket_cookie());
        }
    }
}

/// Searches the socket's routes for `remote`, and leaves the result in them for the functions below.
/// Call it once, at the start of a hook.
#[inline(always)]
pub fn search_routes(ctx: &SocketContext, remote: &SocketAddress, is_sending: bool) {
    if let Some(routes) = existing(&maps::udp_routes, ctx) {
        search(routes, remote, is_sending);
    }
}

#[inline(never)]
fn search(routes: &mut Routes, remote: &SocketAddress, is_sending: bool) {
    let (mut oldest, mut newest) = (u64::MAX, 0);
    for (place, route) in (0..).zip(&mut routes.routes) {
        // Routes fill from the front, and no Service has port 0.
        let is_free = route.frontend_port == 0;
        let age = if is_free || is_for(route, remote) { 0 } else { route.sent };
        if age < oldest {
            oldest = age;
            // SAFETY: the pointer comes from a reference. Volatile keeps it out of a register.
            unsafe { write_volatile(&raw mut routes.place, place) };
        }
        if is_free {
            return;
        }
        if leads_to(route, remote) {
            if is_sending {
                route.superseded = 1;
            } else if route.sent > newest {
                newest = route.sent;
                // SAFETY: as above.
                unsafe { write_volatile(&raw mut routes.leading, place) };
            }
        }
    }
}

/// The backend that the socket last used for `dialled`.
#[inline(always)]
pub fn route_backend(ctx: &SocketContext, dialled: &SocketAddress) -> Option<Backend> {
    let routes = existing(&maps::udp_routes, ctx)?;
    let route = &routes.routes[routes.place as usize % Routes::CAPACITY];
    is_for(route, dialled).then(|| Backend::new(route.backend_address, route.backend_port))
}

/// The frontend through which the socket last sent to `backend`, unless it has since sent directly.
#[inline(always)]
pub fn dialled_to_reach(ctx: &SocketContext, backend: &Backend) -> Option<SocketAddress> {
    let routes = existing(&maps::udp_routes, ctx)?;
    let route = &routes.routes[routes.leading as usize % Routes::CAPACITY];
    (leads_to(route, backend) && route.superseded == 0)
        .then(|| SocketAddress::new(route.frontend_address, route.frontend_port))
}

/// LRU replacement: it takes the frontend's own route, or else a free one, or else the oldest.
#[inline(always)]
pub fn remember_route(ctx: &SocketContext, frontend: &Frontend, backend: &Backend) {
    if let Some(routes) = created(&maps::udp_routes, ctx) {
        routes.clock = routes.clock.wrapping_add(1);
        routes.routes[routes.place as usize % Routes::CAPACITY] = Route {
            frontend_address: frontend.address,
            backend_address: backend.address,
            frontend_port: frontend.port,
            backend_port: backend.port,
            superseded: 0,
            sent: routes.clock,
        };
    }
}

#[inline(always)]
fn is_for(route: &Route, dialled: &SocketAddress) -> bool {
    route.frontend_port == dialled.port && route.frontend_address == dialled.address
}

#[inline(always)]
fn leads_to(route: &Route, backend: &Backend) -> bool {
    route.backend_port == backend.port && route.backend_address == backend.address
}
