//! What the socket hooks have recorded of each socket that they translated.

use anyhow::Result;
use aya::maps::{MapData, SkStorage};
use proxy_common::{Backend, Frontend, Peer, PeerSlot, Protocol, Route, Routes};
use socket2::Socket;

use super::{
    bpf::map::{Array, Maps},
    live::{PEER_CACHE, PEERS, UDP_ROUTES},
};

pub struct SocketTable {
    cache: Array<PeerSlot>,
    peers: SkStorage<MapData, Peer>,
    routes: SkStorage<MapData, Routes>,
}

impl SocketTable {
    pub(super) fn open(live: &Maps) -> Result<Self> {
        Ok(Self {
            cache: live.require(&PEER_CACHE)?,
            peers: live.require(&PEERS)?,
            routes: live.require(&UDP_ROUTES)?,
        })
    }

    /// `None` unless its last connect was translated.
    pub fn peer(&self, socket: &Socket) -> Option<Peer> {
        let cookie = socket.cookie().ok()?;
        let slot = self.cache.get(&((cookie % PeerSlot::COUNT as u64) as u32), 0).ok();
        let cached = slot.filter(|slot| slot.cookie == cookie).map(|slot| slot.peer);
        cached.or_else(|| self.peers.get(socket, 0).ok()).filter(|peer| peer.backend.port != 0)
    }

    /// The frontends that a UDP socket has sent to without connecting.
    pub fn routes(&self, socket: &Socket) -> Vec<Peer> {
        let peer = |route: Route| Peer {
            frontend: Frontend::new(route.frontend_address, route.frontend_port, Protocol::Udp),
            backend: Backend::new(route.backend_address, route.backend_port),
        };
        let all = self.routes.get(socket, 0).into_iter().flat_map(|it| it.routes).map(peer);
        all.filter(|peer| peer.frontend.dialled() != peer.backend).collect()
    }
}
