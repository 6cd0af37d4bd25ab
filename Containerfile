# The image that `cargo xtask dist` makes for this machine's architecture, for those who would rather build in a container.
FROM rust:1.95.0-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist --arch "$(dpkg --print-architecture)"

FROM scratch
COPY --from=build /src/target/dist/rootfs/ /
ENV PATH=/usr/bin
ENTRYPOINT ["socklb"]
