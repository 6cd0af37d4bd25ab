//! One answer of the API server's to a list or a watch, and how it can fail.

use std::{io::Write as _, time::Duration};

use flate2::write::GzDecoder;
use http::header::{CONTENT_ENCODING, RETRY_AFTER};
use http_body_util::BodyExt as _;
use kube::{Client, client::Body};
use tokio::time::timeout;

use super::decode::{ApiError, Encoding};

/// A server that asks for more is asked again by then.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server answered {}: {}", .0.code, .0.message)]
    Refused(ApiError),
    /// With how long it has asked us to wait. It says nothing against our version.
    #[error("the API server answered 429: {0}")]
    Throttled(String, Duration),
    #[error("{0:#}")]
    Transport(anyhow::Error),
    #[error("the API server's answer cannot be read: {0}")]
    Garbled(String),
    #[error("no answer for {}", humantime::format_duration(*.0))]
    Silent(Duration),
    #[error("the API server ended the watch at once")]
    CutShort,
}

impl Error {
    pub fn transport(error: impl Into<anyhow::Error>) -> Self {
        Self::Transport(error.into())
    }

    pub fn refusal(status: ApiError, retry_after: Duration) -> Self {
        match status.code {
            429 => Self::Throttled(status.message, retry_after.min(LONGEST_RETRY_AFTER)),
            _ => Self::Refused(status),
        }
    }

    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused(ApiError { code: status.code, message: status.message })
            }
            kube::Error::Service(cause) => Self::Transport(anyhow::Error::from_boxed(cause)),
            other => Self::transport(other),
        }
    }
}

/// One with a status of success.
pub struct Response {
    pub encoding: Encoding,
    /// What has come, and has not been used yet.
    pub bytes: Vec<u8>,
    body: Body,
    gzip: Option<GzDecoder<Vec<u8>>>,
}

impl Response {
    pub async fn to(request: http::Request<Vec<u8>>, client: &Client) -> Result<Self, Error> {
        let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
        let encoding = Encoding::of(&head.headers);
        let header = |name| head.headers.get(name).and_then(|it| it.to_str().ok());
        if !head.status.is_success() {
            let seconds = header(RETRY_AFTER).and_then(|it| it.parse().ok()).unwrap_or(0);
            let status = encoding.api_error(head.status.as_u16(), &body.collect_bytes().await?);
            return Err(Error::refusal(status, Duration::from_secs(seconds)));
        }
        let gzip = (header(CONTENT_ENCODING) == Some("gzip")).then(|| GzDecoder::new(Vec::new()));
        Ok(Self { encoding, bytes: Vec::new(), body, gzip })
    }

    pub fn is_compressed(&self) -> bool {
        self.gzip.is_some()
    }

    /// Appends what comes next to `bytes`. Returns false at the end.
    pub async fn read_more(&mut self) -> Result<bool, Error> {
        let Some(frame) = self.body.frame().await.transpose()? else { return Ok(false) };
        let data = frame.data_ref().map_or(&[][..], |data| data);
        match &mut self.gzip {
            None => self.bytes.extend_from_slice(data),
            Some(gzip) => {
                let written = gzip.write_all(data).and_then(|()| gzip.flush());
                written.map_err(|error| Error::Garbled(error.to_string()))?;
                self.bytes.append(gzip.get_mut());
            }
        }
        Ok(true)
    }
}

pub async fn within<F: Future>(deadline: Duration, future: F) -> Result<F::Output, Error> {
    timeout(deadline, future).await.map_err(|_| Error::Silent(deadline))
}
