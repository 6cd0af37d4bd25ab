//! The parts that Services and slices have in common.

use std::time::{Duration, SystemTime};

use proxy_common::Protocol;
use serde::Deserialize;

use super::{
    encoded::Identity,
    protobuf::{Entry, Field, Wire, message},
    text::{Text, text},
};
use crate::cluster::facts::{Name, Port};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct Metadata<'a> {
    pub namespace: Text<'a>,
    pub name: Text<'a>,
    pub uid: Text<'a>,
    pub resource_version: String,
    pub creation_timestamp: Option<Time>,
    pub labels: Option<Labels<'a>>,
    pub annotations: Option<Annotations<'a>>,
}

message!(Metadata<'a> {
    1 => name, 3 => namespace, 5 => uid, 6 => resource_version, 8 => creation_timestamp,
    11 => labels, 12 => annotations,
});

/// `None` if it is unset or cannot be read.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(from = "String")]
pub struct Time(pub Option<SystemTime>);

impl From<String> for Time {
    fn from(text: String) -> Self {
        Self(humantime::parse_rfc3339(&text).ok())
    }
}

impl<'a> Field<'a> for Time {
    fn merge(&mut self, value: Wire<'a>) -> Result<(), String> {
        #[derive(Default)]
        struct Timestamp {
            seconds: Option<i64>,
        }
        message!(Timestamp { 1 => seconds });
        let seconds = Timestamp::read(value)?.seconds.and_then(|it| it.try_into().ok());
        self.0 = seconds.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(it)));
        Ok(())
    }
}

impl Metadata<'_> {
    pub fn identity(self) -> Identity {
        Identity {
            name: Name::new(&self.namespace.0, &self.name.0),
            version: self.resource_version,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Labels<'a> {
    #[serde(rename = "kubernetes.io/service-name")]
    pub service_name: Option<Text<'a>>,
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    pub proxy_name: Option<Text<'a>>,
    #[serde(rename = "service.kubernetes.io/headless")]
    pub headless: Option<Text<'a>>,
}

impl<'a> Field<'a> for Labels<'a> {
    fn merge(&mut self, value: Wire<'a>) -> Result<(), String> {
        let entry = Entry::read(value)?;
        match entry.key {
            b"kubernetes.io/service-name" => self.service_name = entry.text(),
            b"service.kubernetes.io/service-proxy-name" => self.proxy_name = entry.text(),
            b"service.kubernetes.io/headless" => self.headless = entry.text(),
            _ => {}
        }
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub struct Annotations<'a> {
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    pub trigger_time: Option<Text<'a>>,
    #[serde(rename = "socklb/path")]
    pub path: Option<Text<'a>>,
    #[serde(rename = "socklb/outlier-detection")]
    pub outlier_detection: Option<Text<'a>>,
    #[serde(rename = "socklb/balance")]
    pub balance: Option<Text<'a>>,
    #[serde(rename = "socklb/forwarding")]
    pub forwarding: Option<Text<'a>>,
}

impl<'a> Field<'a> for Annotations<'a> {
    fn merge(&mut self, value: Wire<'a>) -> Result<(), String> {
        let entry = Entry::read(value)?;
        match entry.key {
            b"endpoints.kubernetes.io/last-change-trigger-time" => self.trigger_time = entry.text(),
            b"socklb/path" => self.path = entry.text(),
            b"socklb/outlier-detection" => self.outlier_detection = entry.text(),
            b"socklb/balance" => self.balance = entry.text(),
            b"socklb/forwarding" => self.forwarding = entry.text(),
            _ => {}
        }
        Ok(())
    }
}

/// A Service's or a slice's, whose fields have the same numbers.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct RawPort<'a> {
    pub name: Option<Text<'a>>,
    pub protocol: Option<Text<'a>>,
    pub port: Option<u16>,
    pub node_port: Option<u16>,
}
message!(RawPort<'a> { 1 => name, 2 => protocol, 3 => port, 5 => node_port });

impl RawPort<'_> {
    pub fn protocol(&self) -> Option<Protocol> {
        text(&self.protocol).map_or(Some(Protocol::Tcp), Protocol::from_name)
    }

    pub fn usable(&self) -> Option<Port> {
        let number = self.port.filter(|&number| number != 0)?;
        let name = text(&self.name).unwrap_or_default().into();
        Some(Port {
            name,
            protocol: self.protocol()?,
            number,
            node_port: self.node_port.unwrap_or(0),
        })
    }
}
