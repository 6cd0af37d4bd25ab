//! Whom the agent trusts over TLS, and who it is.

use std::{fs, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use kube::{Config, client::ConfigExt as _};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret as _;

/// As the files now have them.
#[derive(PartialEq, Eq)]
pub struct Credentials {
    authorities: Option<Vec<Vec<u8>>>,
    /// These two are PEM.
    certificate: Option<Vec<u8>>,
    key: Option<Vec<u8>>,
}

impl Credentials {
    pub fn read(config: &Config) -> Result<Self> {
        let pem = |data: Option<&str>, path: &Option<String>| match (data, path) {
            (Some(data), _) => BASE64_STANDARD.decode(data).context("it has bad base64").map(Some),
            (None, Some(path)) => {
                fs::read(path).with_context(|| format!("cannot read {path}")).map(Some)
            }
            (None, None) => Ok(None),
        };
        let user = &config.auth_info;
        Ok(Self {
            authorities: config.root_cert.clone(),
            certificate: pem(user.client_certificate_data.as_deref(), &user.client_certificate)?,
            key: pem(user.client_key_data.as_ref().map(|it| it.expose_secret()), &user.client_key)?,
        })
    }

    /// The certificate is set here, since kube would refuse X.509 version 1, which Kubernetes takes.
    pub fn tls(&self, config: &Config) -> Result<ClientConfig> {
        let mut anonymous = config.clone();
        let user = &mut anonymous.auth_info;
        (user.client_certificate, user.client_certificate_data) = (None, None);
        (user.client_key, user.client_key_data) = (None, None);
        let mut tls = anonymous.rustls_client_config()?;
        let (certificate, key) = match (&self.certificate, &self.key) {
            (None, None) => return Ok(tls),
            (Some(certificate), Some(key)) => (certificate, key),
            _ => bail!("a client certificate and its key must both be given"),
        };
        let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<Vec<_>, _>>();
        let chain =
            chain.ok().filter(|it| !it.is_empty()).context("the client certificate is not PEM")?;
        let key = PrivateKeyDer::from_pem_slice(key).context("the client key is not PEM")?;
        let key = tls.crypto_provider().key_provider.load_private_key(key)?;
        // As while only one of the two files has been replaced.
        let is_certified = |public: &[u8]| chain[0].windows(public.len()).any(|it| it == public);
        ensure!(
            key.public_key().is_none_or(|it| is_certified(&it)),
            "the client key is not the client certificate's"
        );
        tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
        Ok(tls)
    }
}
