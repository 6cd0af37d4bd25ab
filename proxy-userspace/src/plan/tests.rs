use proxy_common::Frontend;

use super::{fixtures::*, *};
use crate::cluster::facts::{Change, Decoded, Exposure, Service, TrafficPolicy, Update};

fn listed(limit: Size) -> Plan {
    let mut plan = Plan::new(limit);
    plan.apply(Change::Services(Update::All(Vec::new())));
    plan.apply(Change::Slices(Update::All(Vec::new())));
    plan
}

fn room_for(backends: usize) -> Size {
    Size { backends, ..Size::LIMIT }
}

/// Gives the Service at 10.96.0.`host` that many endpoints.
fn scale(plan: &mut Plan, host: u8, endpoints: u8) {
    let owner = format!("service-{host}");
    let slice = slice(&owner, (1..=endpoints).map(|n| endpoint(&n.to_string())));
    plan.apply(Change::Services(Update::One(name(&owner), Some(service(host)).into())));
    plan.apply(Change::Slices(Update::One(name(&owner), Some(slice).into())));
}

fn backends(plan: &Plan, host: u8) -> Option<usize> {
    plan.target(&frontend(host)).map(|target| target.eligible.len())
}

#[test]
fn nothing_is_planned_until_both_lists_are_complete() {
    let mut plan = Plan::new(Size::LIMIT);
    plan.apply(Change::Services(Update::All(vec![(name("web"), Some(service(1)).into())])));
    assert_eq!(plan.settle().frontends, []);
    plan.apply(Change::Slices(Update::All(Vec::new())));
    assert_eq!(plan.settle().frontends, [frontend(1)]);
}

#[test]
fn a_change_touches_only_its_own_frontends() {
    let mut plan = listed(Size::LIMIT);
    (1..=100).for_each(|host| scale(&mut plan, host, 2));
    plan.settle();
    scale(&mut plan, 7, 3);
    scale(&mut plan, 8, 2);
    assert_eq!(plan.settle().frontends, [frontend(7)]);
}

#[test]
fn a_service_that_outgrows_the_limit_is_served_in_part_until_there_is_room() {
    let mut plan = listed(room_for(10));
    scale(&mut plan, 1, 4);
    scale(&mut plan, 2, 4);
    plan.settle();

    scale(&mut plan, 1, 9);
    scale(&mut plan, 2, 5);
    let problems = plan.settle().new_problems;
    assert_eq!((backends(&plan, 1), backends(&plan, 2)), (Some(5), Some(5)));
    assert!(
        matches!(&problems[..], [it] if it.trouble == Trouble::TooLarge && it.name == name("service-1"))
    );

    scale(&mut plan, 1, 8);
    assert!(plan.settle().new_problems.is_empty(), "it is reported once");

    scale(&mut plan, 2, 2);
    plan.settle();
    assert_eq!((backends(&plan, 1), plan.problem_count(Trouble::TooLarge)), (Some(8), 0));
}

#[test]
fn one_huge_service_does_not_crowd_out_small_ones() {
    let mut plan = listed(room_for(20));
    scale(&mut plan, 1, 100);
    (2..=4).for_each(|host| scale(&mut plan, host, 3));
    plan.settle();
    assert_eq!(
        [1, 2, 3, 4].map(|host| backends(&plan, host)),
        [Some(10), Some(3), Some(3), Some(3)]
    );
}

#[test]
fn a_reused_cluster_ip_survives_the_deletion_of_its_last_owner() {
    let mut plan = listed(Size::LIMIT);
    plan.apply(Change::Services(Update::One(name("earlier"), Some(service(1)).into())));
    scale(&mut plan, 1, 2);
    plan.settle();
    plan.apply(Change::Services(Update::One(name("earlier"), Decoded::Absent)));
    assert_eq!(plan.settle().frontends, [frontend(1)]);
    assert_eq!(backends(&plan, 1), Some(2));
}

#[test]
fn a_relist_closes_the_problems_of_objects_that_are_gone() {
    let mut plan = listed(Size::LIMIT);
    plan.apply(Change::Services(Update::One(name("bad"), Decoded::Broken("why".into()))));
    assert_eq!(plan.settle().new_problems.len(), 1);
    plan.apply(Change::Services(Update::All(Vec::new())));
    assert_eq!(plan.problem_count(Trouble::Undecodable), 0);
}

#[test]
fn a_service_that_does_not_fit_still_gives_up_its_old_address() {
    let mut plan = listed(room_for(10));
    scale(&mut plan, 1, 4);
    plan.settle();
    scale(&mut plan, 1, 11);
    plan.apply(Change::Services(Update::One(name("service-1"), Some(service(2)).into())));
    plan.settle();
    assert_eq!((backends(&plan, 1), backends(&plan, 2)), (None, Some(10)));
}

#[test]
fn a_service_whose_frontends_do_not_fit_keeps_those_it_had_and_follows_its_endpoints() {
    let mut plan = listed(Size { frontends: 1, ..Size::LIMIT });
    scale(&mut plan, 1, 4);
    plan.settle();
    scale(&mut plan, 1, 2);
    let external = expose(&mut plan, 1, [192, 0, 2, 1], 0);
    assert_eq!(plan.settle().new_problems[0].trouble, Trouble::TooLarge);
    assert_eq!((backends(&plan, 1), plan.target(&external)), (Some(2), None));
}

fn expose(plan: &mut Plan, host: u8, address: [u8; 4], created: u64) -> Frontend {
    let service = Service { exposure: Some(exposure(address, created).into()), ..service(host) };
    plan.apply(Change::Services(Update::One(
        name(&format!("service-{host}")),
        Some(service).into(),
    )));
    Frontend { address: std::net::IpAddr::from(address).into(), ..frontend(host) }
}

#[test]
fn the_older_service_gets_a_contested_address_whatever_came_first() {
    for order in [[1, 2], [2, 1]] {
        let mut plan = listed(Size::LIMIT);
        let mut contested = frontend(0);
        for host in order {
            scale(&mut plan, host, host);
            contested = expose(&mut plan, host, [192, 0, 2, 1], 10 - u64::from(host));
            let losers: Vec<_> = plan.settle().new_problems.into_iter().map(|it| it.name).collect();
            assert_eq!(losers, Vec::from_iter((host == order[1]).then(|| name("service-1"))));
        }
        assert_eq!(plan.target(&contested).unwrap().eligible.len(), 2);
        plan.apply(Change::Services(Update::One(name("service-2"), Decoded::Absent)));
        plan.settle();
        assert_eq!(plan.target(&contested).unwrap().eligible.len(), 1);
        assert_eq!(plan.problem_count(Trouble::AddressConflict), 0);
    }
}

#[test]
fn an_external_address_gives_way_to_a_later_cluster_ip_and_to_the_api_server() {
    let mut plan = listed(Size::LIMIT);
    scale(&mut plan, 1, 1);
    expose(&mut plan, 1, [10, 96, 0, 2], 0);
    plan.settle();
    assert_eq!(backends(&plan, 2), Some(1));
    scale(&mut plan, 2, 2);
    assert_eq!(plan.settle().new_problems[0].trouble, Trouble::AddressRefused);
    assert_eq!(backends(&plan, 2), Some(2));

    let balancer = expose(&mut plan, 1, [192, 0, 2, 1], 0);
    plan.settle();
    assert!(plan.target(&balancer).is_some() && plan.problem_count(Trouble::AddressRefused) == 0);
    plan.apply(Change::ApiServer(balancer.socket_addr()));
    assert_eq!((plan.settle().frontends, plan.target(&balancer)), (vec![balancer], None));
}

#[test]
fn a_service_that_never_fitted_tells_its_load_balancer_that_it_has_no_backend() {
    for (room, expected) in [(0, 0), (2, 2)] {
        let mut plan = listed(Size { frontends: room, ..Size::LIMIT });
        let exposure = Exposure {
            policy: TrafficPolicy::Local,
            health_port: Some(30_000),
            ..exposure([192, 0, 2, 1], 0)
        };
        plan.apply(Change::Services(Update::One(
            name("web"),
            Some(Service { exposure: Some(exposure.into()), ..service(1) }).into(),
        )));
        plan.apply(Change::Slices(Update::One(
            name("web"),
            Some(slice("web", ["1 local", "2 local"].map(endpoint))).into(),
        )));
        plan.settle();
        assert_eq!(plan.health_ports()[&30_000].local_endpoints[0], expected);
    }
}
