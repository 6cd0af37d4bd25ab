//! What each command prints about a small, healthy cluster.

use std::{
    io::{Read as _, Write as _},
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt as _,
        unix::net::{self, UnixStream},
    },
    process::Command,
    thread,
};

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::*,
    objects::{Endpoint, Service},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use super::{assert_snapshot, finish, socklb};
use crate::fixture::*;

/// A LoadBalancer Service that leaves endpoints out by every rule, and one of UDP and SCTP with a bad annotation.
pub fn populate(lab: &Lab) -> Result<[Service<'_>; 2]> {
    let spec = |host: u8, ports: Value| json!({"ipFamilyPolicy": "SingleStack", "clusterIP": format!("10.96.0.{host}"), "ports": ports});
    let mut exposed = spec(10, json!([{"name": "tcp", "port": 80, "nodePort": 30080}]));
    (
        exposed["externalTrafficPolicy"],
        exposed["externalIPs"],
        exposed["loadBalancerSourceRanges"],
    ) = (json!("Local"), Value::Null, json!(["172.30.0.0/25"]));
    let hinted =
        |place, zone: &str| Endpoint(place, json!({"hints": {"forZones": [{"name": zone}]}}));
    let conditions = |place, serving: bool| {
        Endpoint(
            place,
            json!({"conditions": {"ready": false, "serving": serving, "terminating": serving}}),
        )
    };
    let web = lab.api.balanced(
        "web",
        1,
        exposed,
        &[
            hinted(A2, "elsewhere"),
            hinted(B1, "zone-of-node-a"),
            conditions(A1, true),
            conditions(B2, false),
        ],
    )?;
    let mut sticky = spec(
        11,
        json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "sctp", "port": 54, "protocol": "SCTP"}]),
    );
    sticky["sessionAffinity"] = json!("ClientIP");
    let dns = lab.api.service("dns", sticky, &[A1, A2, B1, B2])?;
    dns.patch(json!({"metadata": {"annotations": {"socklb/path": "neither"}}}))?;
    Ok([web, dns])
}

#[test]
fn status_services_and_explain_describe_a_healthy_node_and_what_is_left_of_it_with_no_agent()
-> Result<()> {
    in_lab(|lab| {
        assert_has(
            &socklb(lab, "status", 5)?,
            &["UNHEALTHY: there is no datapath in /sys/fs/bpf/socklb"],
        );
        assert_has(
            &socklb(lab, "services --pin-dir /sys/fs/bpf/other", 1)?,
            &["/sys/fs/bpf/other", "--pin-dir"],
        );
        let [web, _] = populate(lab)?;
        let mut agent = lab.start_agent(NodeA, &["--max-flows=1000"])?;
        await_pods(&agent, 2)?;
        patiently("the watches", || has(&agent.probe("/readyz")?.body, "every watch is up"))?;
        crate::growth::await_metric(&agent, "socklb_pods{path=\"socket\"}", |pods| pods == 2.0)?;
        traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE)?;
        for (name, arguments, code) in [
            ("status.txt", "status", 0),
            ("status.json", "status --json", 0),
            ("services.txt", "services", 0),
            ("services-one.txt", "services lab/dns", 0),
            ("services-one.json", "services lab/dns --json", 0),
            ("explain-service.txt", "explain lab/web", 0),
            ("explain-address.txt", "explain 172.30.0.11:30080", 0),
            ("explain-address.json", "explain 198.18.2.1:80 --json", 0),
            ("explain-unknown.txt", "explain 172.30.0.12:30080", 5),
        ] {
            assert_snapshot(name, &socklb(lab, arguments, code)?);
        }
        socklb(lab, "services lab/none", 5)?;
        assert_has(&socklb(lab, "explain web", 2)?, &["kube-system/kube-dns"]);

        agent.kill();
        assert_snapshot("services-no-agent.txt", &socklb(lab, "services", 0)?);
        assert_snapshot("explain-no-agent.txt", &socklb(lab, "explain lab/dns", 5)?);
        assert_has(
            &socklb(lab, "status", 5)?,
            &[
                "UNHEALTHY: no agent runs, so Services are served as they last were",
                "attached  socket  connect4",
            ],
        );
        Ok(())
    })
}

#[test]
fn only_root_learns_names_and_only_a_terminal_gets_colour() -> Result<()> {
    in_lab(|lab| {
        let mut hostile = lab::objects::service("x", json!({"clusterIP": "10.96.9.9"}));
        hostile["metadata"]["name"] = json!("secret\u{1b}[2J");
        lab.control_plane()?.store(&[hostile])?;
        let agent = lab.start_agent(NodeA, &[])?;
        assert_has(&socklb(lab, "services", 0)?, &[r"lab/secret\u{1b}[2J"]);
        assert!(!agent.probe("/healthz")?.body.contains("secret"));

        let ask_as = |user: libc::uid_t| {
            let _entered = lab[NodeA].enter()?;
            let ask = || {
                // SAFETY: the bare system call changes the user of this thread alone, which then ends.
                let status = unsafe { libc::syscall(libc::SYS_setresuid, user, user, user) };
                ensure!(status == 0);
                let mut stream = UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(
                    "socklb/control",
                )?)?;
                let mut answer = String::new();
                let _ = stream
                    .write_all(b"\"Directory\"")
                    .and(stream.shutdown(Shutdown::Write))
                    .and(stream.read_to_string(&mut answer));
                Ok(answer)
            };
            thread::scope(|scope| scope.spawn(ask).join().unwrap())
        };
        assert_has(&ask_as(0)?, &["secret"]);
        assert_eq!(ask_as(65_534)?, "");

        let terminal = nix::pty::openpty(None, None)?;
        let mut command = lab.socklb(NodeA)?;
        ensure!(
            command.arg("status").env_remove("NO_COLOR").stdout(terminal.slave).status()?.success()
        );
        let mut shown = [0; 17];
        std::fs::File::from(terminal.master).read_exact(&mut shown)?;
        assert_eq!(&shown, b"\x1b[32mHEALTHY\x1b[0m:");
        Ok(())
    })
}

#[test]
fn help_has_examples_and_exit_codes_and_the_version_names_its_commit_and_layout() -> Result<()> {
    // None of these touches the kernel.
    let run = |arguments: &[&str]| {
        let mut command = Command::new(lab::built(lab::SOCKLB_VARIABLE)?);
        command.args(arguments);
        finish(command, 0)
    };
    let docs = ["configuration", "inspecting"]
        .map(|page| {
            std::fs::read_to_string(format!("{}/../docs/{page}.md", env!("CARGO_MANIFEST_DIR")))
                .unwrap()
        })
        .concat();
    let mut help = run(&["--version"])?;
    for command in
        "run status services explain flows top trace doctor cleanup completions".split(' ')
    {
        let text = run(&[command, "-h"])?;
        assert_has(&text, &["Example", "Exit codes: 0"]);
        let flags = text
            .split("Example")
            .next()
            .unwrap()
            .lines()
            .filter_map(|line| line.trim().split(' ').next())
            .filter(|word| word.starts_with("--"));
        assert_has(&docs, &Vec::from_iter(flags));
        help += &format!("\n$ socklb {command} -h\n{text}");
    }
    assert_snapshot("help.txt", &help);
    for shell in ["bash", "zsh", "fish"] {
        assert_has(&run(&["completions", shell])?, &["explain", "from-file"]);
    }
    Ok(())
}
