//! What Services' annotations ask of the programs.

use std::collections::HashMap;

use proxy_common::{Forwarding, ServiceOptions};

use super::key::service_key;
use crate::cluster::facts::{Name, Service};

/// Only those of Services that ask for something, by [`service_key`].
#[derive(Default)]
pub struct Options {
    by_service: HashMap<u64, ServiceOptions>,
    changed: bool,
}

impl Options {
    pub fn replan(&mut self, name: &Name, service: Option<&Service>) {
        let options = |service: &Service| ServiceOptions {
            path: service.path.value().map_or(0, |path| path as u8),
            outlier_detection: service.outlier_detection.value().unwrap_or_default() as u8,
            balance: service.balance.value().map_or(0, |balance| balance as u8),
            by_stack: (service.forwarding.value() == Some(Forwarding::Stack)).into(),
            ..Default::default()
        };
        let planned = service.map(options).filter(|it| *it != ServiceOptions::default());
        let old = match planned {
            Some(planned) => self.by_service.insert(service_key(name), planned),
            None => self.by_service.remove(&service_key(name)),
        };
        self.changed |= old != planned;
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn by_service(&self) -> HashMap<u64, ServiceOptions> {
        self.by_service.clone()
    }
}
