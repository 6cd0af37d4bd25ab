//! Services that keep changing, and a client that compares real connections with the API's state.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::{self, *},
    objects::{self, SERVICES},
    traffic::{self, PATIENCE},
};
use serde_json::json;
use socket2::{Domain, Type};

const BACKEND_PORT: u16 = 7000;
/// Never changes, so that only a repair can undo damage to it.
pub const QUIET: u8 = 0;
/// Moves to a new port at each change, which writes the frontends map.
const MOVING: u8 = 1;
const COUNT: u8 = 5;
const FROM_OUTSIDE: [u8; 2] = [QUIET, COUNT - 1];

pub struct World<'a> {
    lab: &'a Lab,
    /// Services with a backend on each node, which only some faults dial.
    pub spread: [SocketAddr; 2],
    listener: TcpListener,
    /// Each Service's version, as the API server last acknowledged it.
    versions: [AtomicU32; COUNT as usize],
    /// When the client last began a round in which each Service was right.
    last_right: Mutex<[Instant; COUNT as usize]>,
    stop: AtomicBool,
}

pub struct Observed {
    pub connections: u64,
    pub longest_wrong_while_green: Duration,
}

pub fn frontend(service: u8, version: u32) -> SocketAddr {
    (
        [10, 96, 50, service + 1],
        if service == MOVING { 1000 + version as u16 } else { objects::PORT },
    )
        .into()
}

impl<'a> World<'a> {
    pub fn create(lab: &'a Lab) -> Result<Self> {
        // One pod answers for every backend, and what is not translated fails at once.
        lab[A2].ip("route add local 10.128.0.0/12 dev lo")?;
        lab[NodeA].ip(&format!("route add 10.128.0.0/12 via {}", A2.address(V4)))?;
        lab[A1].ip("route add unreachable 10.96.0.0/16")?;
        lab[NodeA].ip("route add unreachable 10.96.0.0/16")?;
        lab[Outside].ip(&format!("route add 10.96.0.0/16 via {}", NodeA.address(V4)))?;
        let listener = lab[A2].socket(Domain::IPV4, Type::STREAM)?;
        listener.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, BACKEND_PORT)).into())?;
        listener.listen(128)?;
        listener.set_read_timeout(Some(PATIENCE))?;
        let spread = |host: u8| {
            let spec = json!({"clusterIP": format!("10.96.51.{host}")});
            anyhow::Ok(lab.api.service(&format!("spread-{host}"), spec, &[A2, B1])?.frontend(V4))
        };
        let spread = [spread(1)?, spread(2)?];
        let (versions, last_right) =
            (Default::default(), Mutex::new([Instant::now(); COUNT as usize]));
        let world = Self {
            lab,
            spread,
            listener: listener.into(),
            versions,
            last_right,
            stop: false.into(),
        };
        for service in 0..COUNT {
            let spec = json!({"clusterIP": frontend(service, 0).ip()});
            lab.api.create(SERVICES, &objects::service(&format!("chaos-{service}"), spec))?;
            world.write(service, 0)?;
        }
        Ok(world)
    }

    /// A backend's address tells its Service and version.
    fn write(&self, service: u8, version: u32) -> Result<()> {
        let (name, [_, _, high, low]) = (format!("chaos-{service}"), version.to_be_bytes());
        let mut slice = objects::slice_of(&name, [IpAddr::from([10, 128 + service, high, low])]);
        slice["ports"] =
            json!([{"name": "tcp", "port": BACKEND_PORT}, {"name": "next", "port": BACKEND_PORT}]);
        self.lab.api.put_slice(&slice)?;
        if service == MOVING {
            // The last port stays, since clients dial it until this write is acknowledged.
            let port =
                |name, version| json!({"name": name, "port": frontend(service, version).port()});
            let ports = [port("tcp", version.wrapping_sub(1) % 60_000), port("next", version)];
            self.lab
                .api
                .patch(&format!("{SERVICES}/{name}"), &json!({"spec": {"ports": ports}}))?;
        }
        Ok(())
    }

    pub fn keep_changing(&self) {
        for service in (MOVING..COUNT).cycle().take_while(|_| !self.stop.load(SeqCst)) {
            let version = &self.versions[usize::from(service)];
            // While the API server is down, the same change is tried again next time.
            if self.write(service, version.load(SeqCst) + 1).is_ok() {
                version.fetch_add(1, SeqCst);
            }
            sleep(Duration::from_millis(60));
        }
    }

    pub fn changes(&self) -> u32 {
        self.versions.iter().map(|version| version.load(SeqCst)).sum()
    }

    fn is_right(&self, service: u8, client: Place) -> Result<bool> {
        let version = self.versions[usize::from(service)].load(SeqCst);
        let Ok(_stream) =
            traffic::connect_tcp(&self.lab[client], frontend(service, version), PATIENCE / 10)
        else {
            return Ok(false);
        };
        let (accepted, _) = self.listener.accept().context("a connection went astray")?;
        socket2::SockRef::from(&accepted).set_linger(Some(Duration::ZERO))?;
        let IpAddr::V4(backend) = accepted.local_addr()?.ip() else { anyhow::bail!("not IPv4") };
        let [_, owner, high, low] = backend.octets();
        ensure!(owner == 128 + service, "Service {service} led to {backend}");
        Ok(u32::from_be_bytes([0, 0, high, low]) >= version)
    }

    pub fn observe(&self) -> Result<Observed> {
        let mut observed = Observed { connections: 0, longest_wrong_while_green: Duration::ZERO };
        let mut wrong_since = [None; COUNT as usize];
        while !self.stop.load(SeqCst) {
            let began = Instant::now();
            let green = self.lab[NodeA].probe("/readyz").is_ok_and(|reply| reply.code == 200);
            for (service, since) in (0..).zip(&mut wrong_since) {
                // By the socket path, and by the packet path.
                let right = self.is_right(service, A1)?
                    && (!FROM_OUTSIDE.contains(&service) || self.is_right(service, Outside)?);
                if right {
                    self.last_right.lock().unwrap()[usize::from(service)] = began;
                }
                *since = (green && !right).then(|| since.unwrap_or(began));
                let wrong_for = since.map(|since: Instant| since.elapsed()).unwrap_or_default();
                observed.longest_wrong_while_green =
                    observed.longest_wrong_while_green.max(wrong_for);
                observed.connections += 1 + u64::from(right && FROM_OUTSIDE.contains(&service));
            }

            sleep(Duration::from_millis(5));
        }
        Ok(observed)
    }

    /// Waits until the client has seen one Service right, or else all, from now on.
    pub fn await_right(&self, only: Option<u8>) -> Result<()> {
        let now = Instant::now();
        let is_right = |service: u8| self.last_right.lock().unwrap()[usize::from(service)] > now;
        lab::patiently("traffic to be right", || {
            only.map_or_else(|| (0..COUNT).all(is_right), is_right)
                .then_some(())
                .context("it is wrong")
        })
    }

    /// Waits until every changing Service has changed, and that is in the kernel.
    pub fn await_following(&self) -> Result<()> {
        let before = self.changes();
        lab::patiently("more changes", || {
            (self.changes() > before + u32::from(COUNT)).then_some(()).context("there are none")
        })?;
        self.await_right(None)
    }

    pub fn stop_on_drop(&self) -> impl Drop {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        Stop(&self.stop)
    }
}
