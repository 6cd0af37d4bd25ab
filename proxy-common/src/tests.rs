//! The logic that the programs and the agent share.

extern crate std;

use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::collections::HashSet;

use crate::{Direction::*, *};

pub const TABLE: TableShape = TableShape { slots: 16_384, seed: 7 };

fn end(text: &str) -> SocketAddress {
    let parsed: SocketAddr = text.parse().unwrap();
    SocketAddress::new(parsed.ip().into(), parsed.port())
}

pub fn frontend(text: &str, protocol: Protocol) -> Frontend {
    Frontend::new(end(text).address, end(text).port, protocol)
}

pub fn tuple(from: &str, to: &str, protocol: Protocol) -> Tuple {
    Tuple {
        source: end(from).address,
        destination: end(to).address,
        source_port: end(from).port,
        destination_port: end(to).port,
        protocol: protocol as u16,
        direction: 0,
    }
}

fn tcp(from: &str, to: &str) -> Tuple {
    tuple(from, to, Protocol::Tcp)
}

/// From an outside client to a remote backend.
fn masqueraded() -> Flow {
    Flow {
        backend: end("10.244.2.11:0").address,
        backend_port: 8080,
        inner_port: 2001,
        masquerade: end("172.30.0.11:0").address,
        masquerade_port: 3002,
        masqueraded: 1,
        ..Flow::untranslated(
            &tcp("192.0.2.7:40000", "10.96.0.1:80"),
            Flow::OUTSIDE,
            Connection::new(Phase::SYN_SENT, 0, 0),
        )
    }
}

#[test]
fn each_of_a_flows_four_crossings_finds_its_key_and_its_leg() {
    let flow = masqueraded();
    for (packet, direction, key, leg) in [
        (tcp("192.0.2.7:40000", "10.96.0.1:80"), Ingress, FlowKey::Request, Leg::Request),
        (tcp("192.0.2.7:2001", "10.244.2.11:8080"), Egress, FlowKey::Inner, Leg::Forward),
        (tcp("10.244.2.11:8080", "172.30.0.11:3002"), Ingress, FlowKey::Return, Leg::Return),
        (tcp("10.244.2.11:8080", "192.0.2.7:2001"), Egress, FlowKey::Inner, Leg::Reply),
    ] {
        assert_eq!(packet.key(direction), flow.key(key), "{leg:?}");
        assert_eq!(flow.leg(&packet, direction), Some(leg));
        assert!(flow.has_key(&flow.key(key)));
    }
}

#[test]
fn a_packet_that_differs_in_any_field_or_hook_is_not_the_flows() {
    let flow = masqueraded();
    for (packet, direction) in [
        (tcp("192.0.2.8:40000", "10.96.0.1:80"), Ingress),
        (tcp("192.0.2.7:40001", "10.96.0.1:80"), Ingress),
        (tcp("192.0.2.7:40000", "10.96.0.2:80"), Ingress),
        (tcp("192.0.2.7:40000", "10.96.0.1:81"), Ingress),
        (tuple("192.0.2.7:40000", "10.96.0.1:80", Protocol::Udp), Ingress),
        (flow.dialled(), Egress),
        (flow.inner(), Ingress),
    ] {
        assert_eq!(flow.leg(&packet, direction), None, "{packet:?}");
        assert!(!flow.has_key(&packet.key(direction)), "{packet:?}");
    }
}

#[test]
fn backends_sort_by_their_bytes_and_then_by_port() {
    let sorted = [
        "[::1]:9",
        "9.255.0.0:9",
        "10.0.0.255:9",
        "10.0.1.0:255",
        "10.0.1.0:256",
        "[fd00::ff]:1",
        "[fd00:0:0:1::]:1",
    ];
    assert!(sorted.map(end).is_sorted_by(|a, b| a < b));
}

#[test]
fn an_ipv4_address_is_the_same_in_its_mapped_form() {
    let address = |text: &str| Address::from(text.parse::<IpAddr>().unwrap());
    assert_eq!(address("::ffff:127.0.0.9"), address("127.0.0.9"));
    assert_eq!(address("::ffff:10.0.0.1").ip(), Ipv4Addr::new(10, 0, 0, 1));
    for (text, is_v4, is_loopback) in [
        ("127.255.0.1", true, true),
        ("128.0.0.1", true, false),
        ("::127.0.0.1", false, false),
        ("1::ffff:127.0.0.1", false, false),
    ] {
        let found = (address(text).is_v4(), address(text).is_loopback_v4());
        assert_eq!(found, (is_v4, is_loopback), "{text}");
    }
}

#[test]
fn consecutive_addresses_and_ports_spread_over_the_prefilters() {
    let address = |number: u32| Address::v4(Ipv4Addr::from(0x0a60_0000 + number));
    let bits =
        (0..10_000).map(|it| FrontendBit::of(&Frontend::new(address(it), 80, Protocol::Tcp)));
    assert!(bits.collect::<HashSet<_>>().len() > 9_800);

    let buckets = (32_768..42_768).map(|source_port| {
        let request = Tuple { source_port, ..tcp("10.96.0.1:0", "10.96.0.2:80") };
        let bucket = FlowBucket::of(&request, TABLE);
        assert_eq!(bucket, FlowBucket::of(&request.reversed().key(Ingress), TABLE));
        bucket
    });
    assert!(buckets.collect::<HashSet<_>>().len() > 9_500);
}

#[test]
fn a_health_ports_text_is_cut_between_characters() {
    let port = HealthPort::new("default/web", &"€".repeat(14), [0; 2]);
    assert_eq!((port.service(), port.uid()), ("default/web", &*"€".repeat(13)));
}

#[test]
fn a_connection_that_was_taken_over_lasts_from_one_keepalive_to_the_next() {
    let timeouts = Timeouts::default();
    let lifetime_after_a_probe = |is_assured| {
        let mut state = Connection { is_assured, ..Connection::new(Phase::ESTABLISHED, 0, 60) };
        for (from, sequence, acknowledged) in [(Side::Client, 99, 500), (Side::Backend, 500, 100)] {
            let (end, flags) = (sequence, Segment::ACK);
            let segment = Segment { sequence, end, acknowledged, window: 512, flags, scale: 0 };
            state.track_tcp(from, &segment, 0, &timeouts);
        }
        state.expires
    };
    assert_eq!(lifetime_after_a_probe(1), timeouts[Timeout::Established]);
    // One that was picked up from a plain ACK has yet to show that its client hears the backend.
    assert_eq!(lifetime_after_a_probe(0), timeouts[Timeout::Unacknowledged]);
}

#[test]
fn a_denied_clients_repeated_syn_is_its_own_though_a_new_period_has_forgotten_it() {
    const MINUTE_NS: u64 = 60_000_000_000;
    let (allowed, denied) = (Clients(1), Clients(2));
    let mut stats = BackendStats { waiting: denied, ..BackendStats::default() };
    stats.answer(allowed, MINUTE_NS);
    assert_eq!(stats.waiting, Clients::NONE);
    stats.strike_again(denied, MINUTE_NS + 1);
    assert_eq!((stats.waiting, stats.strikes), (denied, 1));
}
