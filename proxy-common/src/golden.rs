//! Golden tests of what a release leaves in the kernel for the next one to read.
//!
//! Do not change a number here. A struct that must change needs a new version of its pin, or of
//! [`LAYOUT_VERSION`], and the old one must stay readable.

use core::mem::offset_of;

use crate::{tests::*, *};

/// Checks a struct's size, and each field's offset and size.
macro_rules! assert_layout {
    ($name:ident, $size:literal, { $($field:ident: $bytes:expr),* $(,)? }) => {
        assert_eq!(size_of::<$name>(), $size, stringify!($name));
        $(
            let start = offset_of!($name, $field);
            let bytes = start..start + field_size(|it: &$name| &it.$field);
            assert_eq!(bytes, $bytes, concat!(stringify!($name), ".", stringify!($field)));
        )*
    };
}

fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

#[test]
fn the_service_tables_keep_layout_1() {
    assert_eq!(LAYOUT_VERSION, 1);
    assert_layout!(Address, 16, { octets: 0..16 });
    assert_layout!(Backend, 24, { address: 0..16, port: 16..18 });
    let placed: [u32; 6] = zerocopy::transmute!(Backend::new(Address::ANY_V6, 0).on(NodeId(7)));
    assert_eq!(placed, [0, 0, 0, 0, 0, 7]);
    assert_layout!(Frontend, 24, { address: 0..16, port: 16..18, protocol: 18..20, node_port: 20..24 });
    assert_layout!(Run, 8, { offset: 0..4, count: 4..8 });
    assert_layout!(Policy, 8, { affinity_seconds: 0..4, local: 4..6, served_somewhere: 6..8 });
    assert_layout!(Set, 48, {
        sources: 0..8, eligible: 8..16, outside: 16..24, serving: 24..32, policy: 32..40,
        service_port: 40..48,
    });
    assert_layout!(State, 40, {
        layout_version: 0..8, generation: 8..16, committed_ns: 16..24, confirmed_ns: 24..32,
        damaged: 32..40,
    });
    assert_eq!(Frontend::CANARY, frontend("127.83.76.66:0", Protocol::Udp));
}

#[test]
fn the_node_tables_keep_layout_1() {
    assert_layout!(Interface, 56, {
        ipv4: 0..16, ipv6: 16..32, owner: 32..36, flags: 36..40, first_port: 40..42,
        port_count: 42..44, mac: 44..50,
    });
    assert_layout!(HealthPort, 176, { service: 0..128, uid: 128..168, local_endpoints: 168..176 });
    type I = Interface;
    assert_eq!([I::ETHERNET, I::POD, I::HOST_SOCKETS_ONLY, I::CLOSED, I::MINOR], [1, 2, 4, 8, 16]);
    assert_eq!([I::SUBNETS, I::NOT_LOCAL, I::TUNNEL], [32, 64, 128]);
    assert_layout!(SubnetKey, 24, { device: 0..8, address: 8..24 });
    assert_layout!(NatSettings, 200, {
        timeouts: 0..56, pod_ranges: 56..120, service_spans: 120..184, masquerade_all: 184..186,
        outlier_detection: 186..188, host_sockets_only: 188..190, paths_by_pod: 190..192,
        balance: 192..193, forwarding: 193..194, node_seed: 196..200,
    });
    assert_layout!(ServiceOptions, 8, { path: 0..1, outlier_detection: 1..2, balance: 2..3, by_stack: 3..4 });
    assert_layout!(NodeKey, 8, { node: 0..4, is_v4: 4..8 });
    assert_layout!(TrialKey, 32, { node: 0..16, frontend: 16..32 });
    assert_layout!(DsrTrials, 24, {
        strikes: 0..4, tried: 4..8, client: 8..12, is_general: 12..16, is_heard: 16..20,
        datagram: 20..24
    });
    assert_eq!([NodeId::UNSAID, NodeId::HERE, NodeId::NOWHERE].map(|it| it.0), [0, 1, 2]);
    assert_eq!(Balance::ALL.map(|it| it as u8), [1, 2, 3]);
    assert_eq!((Forwarding::ALL.map(|it| it as u8), Forwarding::DSR_PORT), ([0, 1, 2], 7483));
    assert_eq!((Interface::NODE, HealthPort::NOT_IN_FAMILY), (0, -1));
}

#[test]
fn the_first_flow_table_stays_readable() {
    assert_layout!(Tuple, 40, {
        source: 0..16, destination: 16..32, source_port: 32..34, destination_port: 34..36,
        protocol: 36..38, direction: 38..40,
    });
    assert_layout!(FlowV1, 104, {
        lock: 0..4, held: 4..8, client: 8..24, frontend: 24..40, backend: 40..56, masquerade: 56..72,
        client_port: 72..74, frontend_port: 74..76, backend_port: 76..78, inner_port: 78..80,
        masquerade_port: 80..82, protocol: 82..83, kind: 83..84, masqueraded: 84..85,
        client_state: 85..86, backend_state: 86..87, expires: 88..92, proof: 92..96, arrival: 96..100,
    });
    assert_layout!(FragmentKey, 40, {
        source: 0..16, destination: 16..32, id: 32..36, protocol: 36..38, direction: 38..40,
    });
    assert_layout!(FragmentRoute, 40, {
        source: 0..16, destination: 16..32, expires: 32..36, redirect: 36..40,
    });
    assert_eq!([Flow::OUTSIDE, Flow::OUTSIDE_KEPT, Flow::INSIDE, Flow::FOREIGN], [1, 2, 3, 4]);
    assert_eq!([Direction::Ingress as u16, Direction::Egress as u16], [1, 2]);
}

#[test]
fn the_flow_table_keeps_version_2() {
    assert_layout!(FlowSlot, 160, { hold: 0..8, flow: 8..160 });
    assert_layout!(Flow, 152, {
        client: 0..16, frontend: 16..32, backend: 32..48, masquerade: 48..64, service_port: 64..72,
        client_port: 72..74, frontend_port: 74..76, backend_port: 76..78, inner_port: 78..80,
        masquerade_port: 80..82, protocol: 82..83, kind: 83..84, masqueraded: 84..85,
        forwarding: 85..86, has_timed_out: 86..87, first_try: 87..88, generation: 88..92, arrival: 92..96, state: 96..152,
    });
    assert_layout!(Connection, 56, {
        expires: 0..4, opened: 4..8, client: 8..28, backend: 28..48, phase: 48..49, is_assured: 49..50,
    });
    assert_layout!(Sender, 20, {
        sent: 0..4, acknowledged: 4..8, limit: 8..12, last: 12..16, scale_gap: 16..17,
        repeats: 17..18, has_sent: 18..19, has_acknowledged: 19..20,
    });
    assert_layout!(TableShape, 8, { slots: 0..4, seed: 4..8 });
    assert_layout!(FlowControl, 72, {
        tables: 0..16, current: 16..24, knows_strays: 24..32, handover: 32..40, limit: 40..48,
        countdown: 64..68,
    });
    assert_layout!(Chore, 184, { task: 16..20, first: 20..24, tallies: 24..32, flow: 32..184 });
    assert_eq!([Flow::MASQUERADED, Flow::NETFILTERS], [5, 6]);
    assert_eq!([Flow::BY_STACK, Flow::DIRECT, Flow::WRAPPED, Flow::DSR_END], [0, 1, 2, 3]);
    assert_eq!([Flow::TRIED_OTHER, Flow::TRIED_WRAPPED], [1, 2]);
    type P = Phase;
    let opening = [P::SYN_SENT, P::SYN_RECEIVED, P::ESTABLISHED];
    let closing = [P::FIN_WAIT, P::CLOSE_WAIT, P::LAST_ACK, P::TIME_WAIT, P::CLOSE];
    assert_eq!((opening.map(|it| it.0), closing.map(|it| it.0)), ([0, 1, 2], [3, 4, 5, 6, 7]));
}

#[test]
fn backends_statistics_keep_version_1() {
    assert_layout!(BackendKey, 24, { address: 0..16, port: 16..18, protocol: 18..20 });
    assert_layout!(BackendStats, 128, {
        counts: 0..40, tried_ns: 40..48, answered_ns: 48..56, waiting_since_ns: 56..64,
        reported_ns: 64..72, waiting: 72..80, served: 80..96, recent: 96..112, strikes: 112..116,
        ports: 116..120, failure: 120..124, is_dns: 124..128,
    });
    assert_eq!(Attempt::ALL.map(|it| it.counter(Protocol::Tcp)), [32, 33, 34, 35, 36]);
    assert_eq!(OutlierDetection::ALL.map(|it| it as u8), [0, 1, 2]);
    assert_eq!(Frontend::CANARY.as_node_port().fallback().node_port, 3);
}

#[test]
fn affinity_and_the_sockets_state_keep_version_1() {
    assert_layout!(AffinityKey, 32, { address: 0..16, netns_cookie: 16..24, service_port: 24..32 });
    assert_layout!(Affinity, 32, { backend: 0..24, used_ns: 24..32 });
    assert_layout!(Peer, 48, { frontend: 0..24, backend: 24..48 });
    assert_layout!(PeerSlot, 64, { cookie: 0..8, claims: 8..12, peer: 16..64 });
    assert_layout!(ConnectedUdp, 56, { peer: 0..48, process: 48..56 });
    assert_layout!(Route, 48, {
        frontend_address: 0..16, backend_address: 16..32, frontend_port: 32..34,
        backend_port: 34..36, superseded: 36..40, sent: 40..48,
    });
    assert_layout!(Routes, 3088, { clock: 0..8, place: 8..12, leading: 12..16, routes: 16..3088 });
    assert_layout!(Host, 24, { socket_cookie: 0..8, netns_cookie: 8..16, process: 16..24 });
    // A socket's slot is its cookie modulo this.
    assert_eq!(PeerSlot::COUNT, 16_384);
}

#[test]
fn the_pods_paths_keep_version_1() {
    assert_layout!(PodKey, 16, { netns_cookie: 0..8, cgroup: 8..16 });
    assert_layout!(PodRecord, 8, { path: 0..1, is_binding: 1..2, cause: 2..3, has_rules: 3..4, netns_inode: 4..8 });
    assert_layout!(Sighting, 24, { netns_cookie: 0..8, cgroup: 8..16, process: 16..24 });
    assert_eq!(Path::ALL.map(|path| path as u8), [1, 2]);
}

#[test]
fn counters_and_traces_keep_version_1() {
    assert_layout!(Tracer, 48, {
        until_ns: 0..8, address: 8..24, service: 24..32, port: 32..36, budget: 36..40,
        missed: 40..48,
    });
    assert_layout!(Decision, 80, {
        frontend: 0..24, backend: 24..48, client: 48..64, service_port: 64..72, origin: 72..76,
        client_port: 76..78, outcome: 78..80,
    });
    assert_layout!(Caller, 32, { netns_cookie: 0..8, cgroup: 8..16, command: 16..32 });
    assert_layout!(TraceSubject, 32, { other_address: 0..16, netns_cookie: 16..24, cgroup: 24..32 });
    assert_layout!(TrafficKey, 32, { service_port: 0..8, backend: 8..32 });
    assert_layout!(Traffic, 80, { connections: 0..8, failures: 8..56, answered: 56..64, made_ns: 64..72, used_ns: 72..80 });
    let counters = [
        "translated",
        "refused",
        "dropped",
        "forgotten",
        "flows_full",
        "ports_exhausted",
        "bypassed",
        "reordered",
    ];
    for (index, name) in counters.into_iter().enumerate() {
        let counter = Counter::ALL.into_iter().find(|it| it.as_str() == name);
        assert_eq!(counter.map(|it| it as usize), Some(index), "{name}");
    }
    use Outcome::*;
    let outcomes = [Translated, Refused, NoBackend, OutsideSourceRanges, Deferred];
    assert_eq!(outcomes.map(|it| it as u16), [0, 1, 2, 3, 4]);
    assert!((0..).zip(Outcome::ALL).all(|(code, outcome)| outcome as u16 == code));
}

#[test]
fn a_frontends_prefilter_bit_never_changes() {
    let node_port = frontend("192.0.2.1:30080", Protocol::Tcp).as_node_port();
    for (frontend, word, bit) in [
        (frontend("10.96.0.1:443", Protocol::Tcp), 15_844, 44),
        (frontend("[fd00:10:96::a]:53", Protocol::Udp), 7_508, 49),
        (node_port, 2_590, 18),
    ] {
        let found = FrontendBit::of(&frontend);
        assert_eq!((found.word(), found.mask()), (word, 1 << bit), "{frontend}");
    }
}

#[test]
fn a_flows_prefilter_bucket_and_its_egress_key_never_change() {
    let four = tuple("192.0.2.7:40000", "10.96.0.1:443", Protocol::Tcp);
    let six = tuple("[2001:db8::7]:5353", "[fd00:10:96::a]:53", Protocol::Udp);
    let buckets = [four, six].map(|it| FlowBucket::of(&it, TABLE));
    assert_eq!(buckets.map(|it| (it.word(), it.one())), [(48_005, 1 << 40), (1_438, 1 << 24)]);
    // The lower port comes first, and of equal ports the lower address.
    assert_eq!(four.key(Direction::Egress), Tuple { direction: 2, ..four.reversed() });
    let tied = tuple("10.0.1.0:53", "10.0.0.2:53", Protocol::Udp);
    assert_eq!(tied.key(Direction::Egress), Tuple { direction: 2, ..tied.reversed() });
}

#[test]
fn the_backend_that_a_client_hashes_to_never_changes() {
    let four = tuple("192.0.2.7:40000", "10.96.0.1:443", Protocol::Tcp);
    let six = tuple("[2001:db8::7]:5353", "[fd00:244:1::b]:53", Protocol::Udp);
    let run: [Backend; 5000] = core::array::from_fn(|position| {
        Backend::new(Address::v4((0x0af4_0000 + position as u32).into()), 8080)
    });
    for (client, hash, positions) in [
        (ClientHash::of_source(&four.source), 0x12ba_9aeb_2a93_9f8c, [6, 24, 553]),
        (ClientHash::of_flow(&four.source, 40_000), 0x3219_632e_1732_e574, [1, 77, 1219]),
        (ClientHash::of_source(&six.source), 0xeac6_cf5d_d4e1_0faa, [8, 72, 4712]),
        (ClientHash::of_namespace(7, 4097), 0xec14_c022_f7ed_e92e, [0, 15, 4837]),
    ] {
        assert_eq!(client, ClientHash(hash));
        let picked = [10, 100, 5000].map(|count| client.pick(&run[..count]));
        assert_eq!(picked, positions.map(|position| run.get(position)));
    }
    let bid = ClientHash::of_source(&six.source).bid(&Backend::new(six.destination, 53), 5);
    assert_eq!(bid, 0xac6a_357a_0700_0005);
}
