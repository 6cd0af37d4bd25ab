//! Plain HTTP in front of the API server, which leaves the watches to its caller.

use std::{
    io::{self, BufRead as _, BufReader, Read as _, Write as _},
    net::TcpStream,
};

use anyhow::{Context as _, Result};

use crate::Api;

impl Api {
    /// Passes one request on, as the administrator. A watch is only opened, and returned with its path.
    pub fn relay(&self, mut client: TcpStream) -> Result<Option<(String, TcpStream)>> {
        client.set_nodelay(true)?;
        let mut reader = BufReader::new(client.try_clone()?);
        let head: Vec<String> = (&mut reader)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let header =
            |name: &str| head.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix(": "));
        let mut words = head.first().context("no request")?.split(' ');
        let (method, path) = words.next().zip(words.next()).context("no request")?;
        let mut body = vec![0; header("content-length").map_or(Ok(0), str::parse)?];
        reader.read_exact(&mut body)?;

        if path.contains("watch=true") {
            let kind = "application/vnd.kubernetes.protobuf;stream=watch";
            write!(client, "HTTP/1.0 200 OK\r\ncontent-type: {kind}\r\n\r\n")?;
            return Ok(Some((path.into(), client)));
        }
        let headers =
            ["accept", "content-type"].map(|name| header(name).map(|value| (name, value)));
        let response =
            self.request(method, path, &Vec::from_iter(headers.into_iter().flatten()), &body)?;
        let kind = response.headers().get("content-type").context("no content type")?.to_str()?;
        write!(client, "HTTP/1.0 {}\r\ncontent-type: {kind}\r\n\r\n", response.status())?;
        io::copy(&mut response.into_body().into_reader(), &mut client)?;
        Ok(None)
    }
}
