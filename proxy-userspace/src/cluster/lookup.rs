//! Asks the API server for one Service and its slices as they are now, past the watches.

use std::sync::Arc;

use kube::{Client, Resource as _, api::ListParams, core::Request};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    decode::{self, Encoded, PageMetadata, Watched},
    facts::{Decoded, Name, Service, Slice},
    response::Error,
};

/// A slice can have a thousand endpoints, and a page is held whole.
const PAGE_SIZE: u32 = 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ServiceFacts {
    pub service: Option<Arc<Service>>,
    /// In the order of their names.
    pub slices: Vec<Arc<Slice>>,
}

pub async fn service(client: &Client, node_name: &str, name: &Name) -> Result<ServiceFacts, Error> {
    // Anything else is no Service's name, and would change the request's meaning.
    let is_label = |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    if !is_label(name.namespace()) || !is_label(name.name()) || name.name().len() > 63 {
        return Ok(ServiceFacts::default());
    }
    let named = ListParams::default().fields(&format!("metadata.name={}", name.name()));
    let owned =
        ListParams::default().labels(&format!("kubernetes.io/service-name={}", name.name()));
    let (mut services, slices) = tokio::try_join!(
        list(client, node_name, name.namespace(), named),
        list(client, node_name, name.namespace(), owned)
    )?;
    Ok(ServiceFacts { service: services.pop(), slices })
}

async fn list<T: Watched>(
    client: &Client,
    node_name: &str,
    namespace: &str,
    params: ListParams,
) -> Result<Vec<Arc<T>>, Error> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: PageMetadata,
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }
    let requests = Request::new(T::Api::url_path(&(), Some(namespace)));
    let (mut params, mut found) = (params.limit(PAGE_SIZE), Vec::new());
    loop {
        let body = client.request_text(requests.list(&params).map_err(Error::transport)?).await?;
        let page: Page<'_> = decode::parse(&body).map_err(Error::Garbled)?;
        for item in page.items {
            if let Ok((_, Decoded::Usable(fact))) =
                decode::object(Encoded::Json(item.get()), node_name)
            {
                found.push(fact);
            }
        }
        params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}
