name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # The tests take their tools and kernels from Debian, and make namespaces and cgroups.
      image: rust:1.95.0-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build earlier releases.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      # The checkout is another user's, and the binary names its commit.
      - run: git config --global --add safe.directory "$PWD"
      - run: cargo xtask test
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            target/dist/socklb-*
            target/dist/SHA256SUMS

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Check that the tag is the version that was built
        run: |
          test -f "dist/socklb-${GITHUB_REF_NAME#v}.oci.tar"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
      - name: Push the image
        run: |
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy --all "oci-archive:dist/socklb-$VERSION.oci.tar" "docker://$IMAGE:$VERSION"
      - name: Push the chart, which names that image
        run: |
          sed -i "s|repository: localhost/socklb|repository: $IMAGE|" deploy/helm/socklb/values.yaml
          helm package deploy/helm/socklb
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "socklb-$VERSION.tgz" "oci://$IMAGE/charts"
      - name: Make the release
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
