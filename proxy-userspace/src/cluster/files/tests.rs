use std::io::Write as _;

use super::*;
use crate::cluster::facts::Decoded;

const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec:\n  clusterIP: 10.96.0.9\n  ports:\n  - {name: on, port: 80}\n";
const SLICE: &str = "kind: EndpointSlice\nmetadata: {generateName: web-, labels: {kubernetes.io/service-name: web}}\nports: [{port: 80}]\nendpoints: [{addresses: [10.0.0.1], conditions: {ready: no}}]\n";
const AS_JSON: &str = r#"{"kind": "Service", "metadata": {"name": "web"}, "spec": {"clusterIPs": ["10.96.0.9"], "ports": [{"name": "on", "port": 80}]}}"#;

fn parse(text: impl AsRef<[u8]>) -> Result<String, String> {
    let parsed = Manifest::parse(text.as_ref(), "here");
    parsed
        .map(|it| format!("{:?}", it.services))
        .map_err(|flaw| format!("{}: {}", flaw.line, flaw.message))
}

fn as_item(object: &str) -> String {
    format!("- {}\n", object.trim().replace('\n', "\n  "))
}

#[test]
fn every_usual_form_reads_the_same() {
    let expected = parse(SERVICE).unwrap();
    assert!(expected.contains("default/web") && expected.contains("10.96.0.9"));
    let others = "kind: Deployment\nspec: {items: 3}\n---\napiVersion: serving.knative.dev/v1\nkind: Service\n---\nresources: [a.yaml]\n";
    for form in [
        format!("\u{feff}{}", SERVICE.replace('\n', "\r\n")).into_bytes(),
        format!("\u{feff}{SERVICE}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("# comment\n---\n---\n{others}---\n{SERVICE}...\n").into(),
        format!("apiVersion: v1\nitems:\n{}kind: List\n", as_item(SERVICE)).into(),
        AS_JSON.into(),
        format!("\u{feff}metadata: {{team: a}}\n---\n\u{feff}{SERVICE}").into(),
        format!("{{\"kind\": \"Pod\"}}\n[{AS_JSON}]").into(),
        format!(
            r#"{{"kind": "ServiceList", "items": [{}]}}"#,
            AS_JSON.replace(r#""kind": "Service","#, "")
        )
        .into(),
    ] {
        assert_eq!(parse(&form).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn an_error_gives_its_line_and_cause() {
    let bad = SERVICE.replace("port: 80", "port: 70000");
    let laughs = (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)
    });
    for (text, start, cause) in [
        (format!("{SERVICE}  - {{port: 81\n"), "8:", "not valid YAML"),
        (format!("{SERVICE}---\n{bad}"), "9:", "Service web: invalid value: integer `70000`"),
        (format!("kind: List\nitems:\n{}{}", as_item(SERVICE), as_item(&bad)), "10:", "70000"),
        (format!("apiVersion: v1\nitems:\n{}", as_item(SERVICE)), "1:", "cut short"),
        (format!("\n\n{}", &AS_JSON[..60]), "3:", "not valid JSON"),
        (
            "kind: EndpointSlice\nmetadata: {name: a}\nendpoints: [{addresses: [10.0.0]}]".into(),
            "1:",
            "no IPv4 address",
        ),
        (format!("[\n{AS_JSON},\n{}]", AS_JSON.replace("80", "70000")), "3:", "70000"),
        (format!("{SERVICE}  loadBalancerSourceRanges: [10.0.0.0-8]\n"), "1:", "a range such as"),
        (format!("{SERVICE}  externalIPs: [example.org]\n"), "1:", "an IP address"),
        (format!("{SERVICE}  type: Nodeport\n"), "1:", "must be one of ClusterIP"),
        (SERVICE.replace("web", "My/Web"), "1:", "lower-case"),
        (SERVICE.replace("Service", "service"), "1:", "write Service"),
        (SLICE.replace("port: 80", "port: 80, protocol: udp"), "1:", "one of TCP"),
        (format!("{SERVICE}  externalIps: [192.0.2.1]\n"), "8:", "write externalIPs"),
        (
            format!("{SERVICE}---\n{SERVICE}  sessionAfinity: ClientIP\n"),
            "16:",
            "write sessionAffinity",
        ),
        (
            format!("{SERVICE}  loadBalancerSourceRange: []\n"),
            "8:",
            "write loadBalancerSourceRanges",
        ),
        (format!("{SERVICE}externalIPs: []\n"), "8:", "belongs under spec"),
        (
            SLICE.replace("conditions: {ready: no}", "\n ready: false"),
            "5:",
            "under endpoints.conditions",
        ),
        (format!("{{}}\n{}", AS_JSON.replace("\"port\"", "\n\"Port\"")), "3:", "write port"),
        (format!("kind: list\nitems:\n{}", as_item(SERVICE)), "1:", "write List"),
        (
            format!("{SERVICE}  selector: [{}]", "0,".repeat(500_000)),
            "1:",
            "more than 500000 values",
        ),
        (
            format!("{SERVICE}  load_balancer_source_ranges: []\n"),
            "8:",
            "write loadBalancerSourceRanges",
        ),
        (
            format!("{SERVICE}sourceRanges: []\n"),
            "8:",
            "loadBalancerSourceRanges belongs under spec",
        ),
        (
            SLICE.replace("conditions: {ready", "targetRef: {Ready"),
            "4:",
            "under endpoints.conditions",
        ),
        (format!("kind: List\nItems:\n{}", as_item(SERVICE)), "1:", "no `items`"),
        ("kind: List\nitems: [{kind: List}]".into(), "2:", "inside another"),
        (SERVICE.replace("Service", "Ｓｅｒｖｉｃｅ"), "1:", "ASCII"),
        (SERVICE.replace("v1", "core/v1"), "1:", "write v1"),
        (format!("apiVersion: discovery.k8.io/v1\n{SLICE}"), "1:", "write discovery.k8s.io/v1"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a,".repeat(1000)),
            "2:",
            "not valid YAML",
        ),
        ("[".repeat(100_000), "1:", "nests more than 64"),
        (format!("a: {}{}", "[".repeat(70), "]".repeat(70)), "1:", "nests more than 64"),
        (laughs, "", "not valid YAML"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.starts_with(start) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_service_with_no_address_is_reported_and_harms_no_other() {
    let text = format!("{}---\n{SERVICE}", SERVICE.replace("clusterIP: 10.96.0.9", "selector: {}"));
    let services = Manifest::parse(text.as_bytes(), "here").unwrap().services;
    assert!(
        matches!(&services[..], [(_, Decoded::Broken(why)), (_, Decoded::Usable(_))] if why.contains("spec.clusterIP"))
    );
}

#[test]
fn slices_are_read_as_kubectl_would_create_them() {
    let text = [SLICE, &SLICE.replace(".0.1", ".0.2"), &SLICE.replace("service-name", "name")]
        .join("---\n");
    let slices = Manifest::parse(text.as_bytes(), "here").unwrap().slices;
    let [(first, Decoded::Usable(slice)), (second, _), (_, Decoded::Broken(why))] = &slices[..]
    else {
        panic!("{slices:?}")
    };
    assert!(first != second && !slice.endpoints[0].ready && why.contains("label"));
}

#[test]
fn a_file_that_is_open_empty_or_too_large_keeps_its_last_good_state() {
    let path = std::env::temp_dir().join(format!("socklb-files-{}.yaml", std::process::id()));
    fs::write(&path, SERVICE).unwrap();
    let mut files = Files::open(&path, "here").unwrap();
    let mut settles = || ([(); 3].map(|()| files.poll()).contains(&true), files.errors().concat());

    let mut writer = File::create(&path).unwrap();
    writer.write_all(b"kind: Pod\n").unwrap();
    assert_eq!(settles(), (false, String::new()));
    let refusal = || Files::open(&path, "here").err().unwrap().to_string();
    assert!(refusal().contains("open for writing"));
    for (size, cause) in [(0, "it is empty"), (MAX_BYTES + 1, "larger than 32 MiB")] {
        writer.set_len(size).unwrap();
        drop(writer);
        assert!(matches!(settles(), (false, error) if error.contains(cause)));
        assert!(refusal().contains(cause));
        writer = File::options().write(true).open(&path).unwrap();
    }
    drop(writer);
    fs::write(&path, "# none\n").unwrap();
    assert_eq!(settles(), (true, String::new()));
    fs::remove_file(&path).unwrap();
}

#[test]
fn what_is_ignored_gets_a_remark_with_its_line() {
    let slice = SLICE.replace("[10.0.0.1]", "[10.0.0.1, 10.0.0.2]");
    let text = format!(
        "{SERVICE}  futureField: {{8080: a, ~: b}}\n  type: NodePort\n---\nkind: List\nitems:\n{}- {{kind: Endpoints, metadata: {{name: old}}}}",
        as_item(&slice)
    );
    let remarks = Manifest::parse(text.as_bytes(), "here").unwrap().remarks;
    let expected =
        [(7, "no nodePort"), (16, "first address"), (17, "Endpoints old"), (8, "futureField")];
    assert_eq!(remarks.len(), expected.len(), "{remarks:?}");
    for (remark, (line, part)) in remarks.iter().zip(expected) {
        assert!(remark.line == line && remark.message.contains(part), "{remark:?}");
        assert_eq!(remark.is_loss, part != "futureField");
    }
}
