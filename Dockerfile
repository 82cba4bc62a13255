# docker buildx build --platform linux/amd64,linux/arm64 --build-arg VERSION=v0.1.0 -t IMAGE .
ARG BUILD_IMAGE=golang:1.26
ARG BASE_IMAGE=scratch

# The compiler runs on the builder's own architecture and cross-compiles, so no emulator is needed.
FROM --platform=$BUILDPLATFORM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd/outrigger cmd/outrigger
COPY pkg pkg
ARG TARGETOS
ARG TARGETARCH
ARG VERSION=dev
ARG GOFLAGS=-trimpath
# Without gRPC's debug page nothing uses html/template, and the linker can drop
# unused methods: the binary is 40% smaller, and so is its share of the memory.
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -tags grpcnotrace -ldflags "-s -w -X main.version=$VERSION" -o /outrigger ./cmd/outrigger

# The sidecar talks only to a Unix socket and to the API server, whose CA comes
# with the service account. It needs no other file.
FROM ${BASE_IMAGE}
ARG VERSION=dev
LABEL org.opencontainers.image.title="Outrigger" \
      org.opencontainers.image.description="Provisioner and attacher sidecar for any CSI driver" \
      org.opencontainers.image.source="https://github.com/csi-outrigger/outrigger" \
      org.opencontainers.image.version="$VERSION"
COPY --from=build /outrigger /outrigger
USER 65532:65532
ENTRYPOINT ["/outrigger"]
