//! The backends that outlier detection has found dead, as the plan applies them.

use foldhash::HashMap;
use proxy_common::{BackendKey, OutlierDetection, Protocol};

use super::select::Candidate;
use crate::cluster::facts::{Fingerprint, Name, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlier {
    /// It says nothing of a later pod at that address.
    pub pod: Option<Fingerprint>,
    /// Otherwise it stays in the sets, as when its siblings fail too.
    pub is_ejected: bool,
    /// Its pod is there, and has only this port closed.
    pub refuses: bool,
    /// By a probe or an ICMP error. A sound UDP server may ignore what it does not understand, so
    /// silence alone takes neither its flows nor its node's place at a load balancer.
    pub is_confirmed: bool,
}

/// One Service's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outliers(pub HashMap<BackendKey, Outlier>);

pub type OutliersByService = HashMap<Name, Outliers>;

impl Outliers {
    /// The annotation counts at once, before the detector has heard of it.
    pub fn of<'a>(all: &'a OutliersByService, name: &Name, service: &Service) -> Option<&'a Self> {
        let mode = service.outlier_detection.value().unwrap_or_default();
        all.get(name).filter(|_| mode == OutlierDetection::Eject)
    }

    fn get(&self, candidate: &Candidate<'_>, protocol: Protocol) -> Option<&Outlier> {
        let outlier = self.0.get(&BackendKey::new(&candidate.backend, protocol));
        outlier.filter(|outlier| outlier.pod == candidate.endpoint.pod)
    }

    pub fn confirmed(&self, candidate: &Candidate<'_>, protocol: Protocol) -> Option<&Outlier> {
        self.get(candidate, protocol).filter(|outlier| outlier.is_confirmed)
    }

    pub fn ejects(&self, candidate: &Candidate<'_>, protocol: Protocol) -> bool {
        self.get(candidate, protocol).is_some_and(|outlier| outlier.is_ejected)
    }
}
