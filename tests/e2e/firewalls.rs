//! Firewall rules that work under kube-proxy and not here. Each is shown to break, to be named by
//! `doctor` and by the agent, and to be mended by the remedy that they give.

use std::{fs, net::SocketAddr};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent,
    Family::{self, V4},
    KubeProxyMode, Lab,
    Place::*,
    Process,
    network::POD_RANGES,
    objects::Service,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::fixture::*;

const FINE: &str = "no rule matches a Service's address or NodePort, or needs its DNAT";
const DNAT: &str = "admits Services by conntrack's DNAT status";
const ORIGINAL: &str = "asks conntrack for a Service's address";
const PREROUTING: &str = "matches a Service's address or NodePort, and";
const HELPER: &str = "a conntrack helper";

fn doctor(lab: &Lab) -> Result<String> {
    let mut doctor = lab.socklb(NodeA)?;
    doctor
        .args(["doctor", "--hostname-override=node-a", "--kubeconfig"])
        .arg(lab.kubeconfig("socklb"));
    Ok(String::from_utf8(doctor.output()?.stdout)?)
}

fn expect_warning(lab: &Lab, agent: &Agent, parts: &[&str]) -> Result<()> {
    assert_has(&doctor(lab)?, parts);
    patiently("the agent's warning", || {
        let health = agent.probe("/healthz")?.expect(200)?.body;
        parts.iter().try_for_each(|part| has(&health, part).and(has(&agent.log(), part)))
    })
}

fn expect_no_warning(lab: &Lab, agent: &Agent) -> Result<()> {
    assert_has(&doctor(lab)?, &[FINE]);
    crate::growth::await_metric(agent, "socklb_warnings", |count| count == 0.0)
}

fn is_cut_off(lab: &Lab, to: SocketAddr) -> Result<()> {
    ensure!(traffic::ask_tcp(&lab[Outside], to, PATIENCE / 6).is_err(), "{to} answers");
    Ok(())
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn doctor_names_the_rule_in_every_kind_of_firewall() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let ([v4, v6], port) =
            (Family::BOTH.map(|it| web.balancer(it).ip()), web.node_port_number());
        let nft = |hook: &str, rules: &str| {
            format!(
                "nft 'table inet wall {{ chain guard {{ type filter hook {hook} priority 0; {rules}; }}; }}'"
            )
        };
        let iptables =
            |rules: &str| ["iptables", "iptables-legacy"].map(|tool| rules.replace('@', tool));
        let by_dnat = "@ -N mine; @ -A FORWARD -j mine; @ -A mine -p icmp -j ACCEPT; @ -A mine -m conntrack --ctstate DNAT -j ACCEPT; @ -A FORWARD -j REJECT";
        let cases: [(&[String], &[&str]); 13] = [
            (
                &[nft("forward", "ct status dnat accept; reject")],
                &["rule 1 of inet wall guard", DNAT],
            ),
            (&iptables(by_dnat), &["rule 2 of", "filter mine", DNAT]),
            (&[nft("forward", "ct status dnat accept")], &[]),
            (&[nft("forward", "ct status dnat accept; iifname eth0 accept; reject")], &[]),
            (&iptables(&format!("{by_dnat}; @ -A mine -d 10.244.0.0/16 -j ACCEPT")), &[]),
            (&[nft("output", &format!("ct original ip6 daddr {v6} meta mark set 1"))], &[ORIGINAL]),
            (
                &iptables(&format!(
                    "@ -t mangle -A PREROUTING -m conntrack --ctorigdst {v4} -j MARK --set-mark 1"
                )),
                &["mangle PREROUTING", ORIGINAL],
            ),
            (
                &[
                    nft("prerouting", &format!("ip daddr {{ 192.0.2.1, {v4} }} drop")),
                    nft("prerouting", &format!("tcp dport {port} drop")),
                ],
                &[PREROUTING],
            ),
            (
                &iptables(
                    "@ -t raw -N early; @ -t raw -A PREROUTING -j early; @ -t raw -A early -d 198.18.0.0/15 -p tcp --dport 80 -j DROP",
                ),
                &["rule 1 of", "raw early", PREROUTING],
            ),
            (
                &[format!("ip6tables-legacy -t raw -A PREROUTING -d {v6} -j DROP")],
                &["ip6tables-legacy raw PREROUTING", PREROUTING],
            ),
            (
                &[nft(
                    "prerouting",
                    &format!(
                        "ip daddr 10.0.0.0/8 accept; ip daddr {v4} tcp dport 22 drop; tcp dport 80 accept"
                    ),
                )],
                &[],
            ),
            (&iptables("@ -t raw -A PREROUTING -p udp --dport 80 -j CT --helper tftp"), &[HELPER]),
            (&iptables("@ -t raw -A PREROUTING -p udp --dport 69 -j CT --helper tftp"), &[]),
        ];
        let run = |script: &str| {
            lab[NodeA].sh(&format!(
                "export XTABLES_LOCKFILE={}/lock; {script}",
                lab.sandbox.directory.display()
            ))
        };
        for (rules, parts) in
            cases.into_iter().flat_map(|(all, parts)| all.iter().map(move |it| (it, parts)))
        {
            run(rules)?;
            let (said, parts) = (doctor(lab)?, if parts.is_empty() { &[FINE] } else { parts });
            parts.iter().try_for_each(|part| has(&said, part)).with_context(|| rules.clone())?;
            run(
                "nft flush ruleset; for tool in iptables-legacy ip6tables-legacy; do for table in raw mangle filter; do $tool -t $table -F; $tool -t $table -X; done; done",
            )?;
        }
        Ok(())
    })
}

/// Real firewalld on node-a, with its default zone, and a message bus of its own.
struct Firewalld<'a> {
    lab: &'a Lab,
    /// Shell lines that find its libraries and its bus.
    environment: String,
    _processes: [Process; 2],
}

impl<'a> Firewalld<'a> {
    fn start(lab: &'a Lab) -> Result<Self> {
        let home = lab.sandbox.directory.display();
        let environment = format!(
            "root=$(dirname $(command -v firewalld))/../..
             export PYTHONPATH=$root/usr/lib/python3/dist-packages PYTHONDONTWRITEBYTECODE=1 DBUS_SYSTEM_BUS_ADDRESS=unix:path={home}/bus
             export GI_TYPELIB_PATH=$(echo $root/usr/lib/*/girepository-1.0)"
        );
        let policy = r#"<allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>"#;
        fs::write(
            format!("{home}/bus.xml"),
            format!(
                r#"<busconfig><listen>unix:path={home}/bus</listen><policy context="default">{policy}</policy></busconfig>"#
            ),
        )?;
        // The node has mounts of its own, so this hides the machine's from firewalld.
        lab[NodeA].sh(&format!(
            "{environment}\nmount -t tmpfs tmpfs /run; cp -r $root/etc/firewalld {home}/firewalld"
        ))?;
        let start = |name: &str, arguments: String| {
            let mut command = lab[NodeA].command("sh");
            command.args(["-ec", &format!("{environment}\nexec {name} {arguments}")]);
            Process::spawn(command, lab.sandbox.log(&format!("{name}-on-node-a")))
        };
        let bus = start("dbus-daemon", format!("--nofork --config-file {home}/bus.xml"))?;
        patiently("the bus", || fs::metadata(format!("{home}/bus")))?;
        let daemon = start(
            "firewalld",
            format!(
                "--nofork --nopid --log-target console --system-config {home}/firewalld --default-config $root/usr/lib/firewalld"
            ),
        )?;
        let this = Self { lab, environment, _processes: [bus, daemon] };
        patiently("firewalld", || this.run("firewall-cmd --state")).map(|_| this)
    }

    fn run(&self, script: &str) -> Result<String> {
        self.lab[NodeA].sh(&format!("{}\n{script}", self.environment))
    }
}

/// The commands that docs/compatibility.md gives, for the lab's pod ranges.
fn firewalld_remedy() -> Result<String> {
    let manual = fs::read_to_string(format!("{}/docs/compatibility.md", lab::CHECKOUT))?;
    let commands = Vec::from_iter(manual.lines().filter(|line| line.contains("firewall-cmd ")));
    Ok(format!("POD_RANGES='{}'\n{}", POD_RANGES.replace(',', " "), commands.join("\n")))
}

#[test]
fn firewalld_stops_outside_clients_until_it_has_the_policy() -> Result<()> {
    in_lab(|lab| {
        let (web, firewalld) =
            (lab.api.balanced("web", 1, Value::Null, &[A2, B1])?, Firewalld::start(lab)?);
        assert_has(&doctor(lab)?, &["of inet firewalld filter_FORWARD", DNAT]);
        let kube_proxy = lab.start_kube_proxy(
            NodeA,
            KubeProxyMode::Nftables,
            &["--nodeport-addresses=0.0.0.0/0,::/0"],
        )?;
        patiently("kube-proxy", || is_exposed(lab, &web, &[A2, B1]))?;
        drop(kube_proxy);
        lab[NodeA].sh("nft delete table ip kube-proxy; nft delete table ip6 kube-proxy")?;

        let agent = lab.start_agent(NodeA, &[])?;
        web.external_frontends().into_iter().try_for_each(|to| is_cut_off(lab, to))?;
        expect_warning(lab, &agent, &["of inet firewalld filter_FORWARD", DNAT, "with a policy"])?;
        firewalld.run(&firewalld_remedy()?)?;
        is_exposed(lab, &web, &[A2, B1])?;
        expect_no_warning(lab, &agent)
    })
}

/// The client is behind a second uplink, and the main table has no route back to it.
#[test]
fn a_rule_on_the_source_address_routes_replies_as_a_mark_did() -> Result<()> {
    in_lab(|lab| {
        let (web, node) = (lab.api.balanced("web", 1, Value::Null, &[A2])?, &lab[NodeA]);
        let (to, client) = (web.balancer(V4), "100.64.0.1");
        node.sysctl(&[("ipv4/conf/all/rp_filter", "0"), ("ipv4/conf/default/rp_filter", "0")])?;
        node.ip(&format!("link add edge up type veth peer name edge netns {}\naddr add 172.31.0.1/24 dev edge\nroute add default via 172.31.0.2 table 7\nrule add fwmark 7 lookup 7", lab[Outside].pid()))?;
        lab[Outside].ip(&format!("link set edge up\naddr add 172.31.0.2/24 dev edge\naddr add {client} dev lo\nroute add {} via 172.31.0.1 src {client}", to.ip()))?;
        node.sh(&format!("iptables -t mangle -A PREROUTING -m conntrack --ctorigdst {} --ctdir REPLY -j MARK --set-mark 7", to.ip()))?;
        let agent = lab.start_agent(NodeA, &[])?;
        is_cut_off(lab, to)?;
        expect_warning(
            lab,
            &agent,
            &["rule 1 of ip mangle PREROUTING", ORIGINAL, "ip rule add from"],
        )?;
        node.sh(&format!("iptables -t mangle -F; ip rule add from {} lookup 7", to.ip()))?;
        traffic::expect_backends(&lab[Outside], to, &[A2])?;
        expect_no_warning(lab, &agent)
    })
}

fn fetch_by_tftp(lab: &Lab, service: &Service, flags: &[&str]) -> Result<String> {
    let files = lab.sandbox.directory.join("tftp");
    fs::create_dir_all(&files)?;
    fs::write(files.join("boot"), "image")?;
    let mut server = lab[B1].command("dnsmasq");
    server.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--enable-tftp"]).args(flags);
    server.arg(format!("--tftp-root={}", files.display()));
    let server = Process::spawn(server, lab.sandbox.log("dnsmasq"))?;
    patiently("dnsmasq", || has(&server.log(), "TFTP root"))?;
    lab[Outside].sh(&format!(
        "curl -sS --noproxy '*' --max-time 2 tftp://{}/boot",
        service.balancer(V4).ip()
    ))
}

#[test]
fn tftp_needs_a_server_that_keeps_to_one_port() -> Result<()> {
    in_lab(|lab| {
        let ports = json!([{"name": "tftp", "protocol": "UDP", "port": 69}]);
        let tftp = lab.api.balanced("tftp", 1, json!({"ports": ports}), &[B1])?;
        tftp.set_slices("main", ports, &[B1])?;
        lab[NodeA].nft("table inet wall {\nct helper boot {\ntype \"tftp\" protocol udp\n}\nchain in {\ntype filter hook prerouting priority 0\nudp dport 69 ct helper set \"boot\"\n}\n}")?;
        let agent = lab.start_agent(NodeA, &[])?;
        ensure!(fetch_by_tftp(lab, &tftp, &[]).is_err(), "it works as it is");
        expect_warning(lab, &agent, &["rule 1 of inet wall in", HELPER, "--tftp-single-port"])?;
        assert_eq!(fetch_by_tftp(lab, &tftp, &["--tftp-single-port"])?, "image");
        Ok(())
    })
}
