VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
REGISTRY ?= ghcr.io/csi-outrigger
DOWNLOADS ?= https://github.com/csi-outrigger/outrigger/releases/download
IMAGE ?= $(REGISTRY)/outrigger:$(VERSION)
ONLY_AMD64 ?= false
KUBE_VERSIONS ?= 1.32.3 1.37.3
DRIVERS ?= TestDriver HostPath
SEED ?= 1
LIFECYCLES ?= 500
KILLS ?= 20
SCENARIOS ?= burst,footprint

export CGO_ENABLED := 0
# Runs a command with helm and golangci-lint on its PATH, installing them if need be.
WITH_TOOLS = tools=$$(go run ./test/cmd/tools) && PATH="$$tools:$$PATH"
RELEASE_ENV = VERSION=$(VERSION) REGISTRY=$(REGISTRY) DOWNLOADS=$(DOWNLOADS) ONLY_AMD64=$(ONLY_AMD64) \
	SOURCE_DATE_EPOCH=$$(git log -1 --format=%ct)
# The linter's cache holds findings under the paths of the checkout that made them, and reports those in any other.
export GOLANGCI_LINT_CACHE ?= $(shell go env GOCACHE)/golangci-lint$(subst /,-,$(CURDIR))
# With the tag that the sidecar is built with, nothing is compiled twice.
TEST = go test -vet=off -tags grpcnotrace
TAGS = grpcnotrace,drivers,node,peer,release
GENERATED = deploy docs/flags.md docs/values.md docs/permissions.md docs/class-keys.md docs/events.md docs/annotations.md \
	docs/metrics.md docs/plugin.md go.mod go.sum test/internal/harness/roles.json \
	charts/outrigger/values.yaml charts/outrigger/values.schema.json charts/outrigger/templates/_roles.tpl

.PHONY: help build image demo cluster test test-unit test-e2e test-race test-peer test-drivers test-node \
	test-conformance test-versions test-release release publish chaos bench fuzz lint vulncheck generate drift

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-17s %s\n", $$1, $$2}' Makefile

build: ## Build the sidecar and the kubectl plugin into bin/
	go build -tags grpcnotrace -ldflags '-X main.version=$(VERSION)' -o bin/ ./cmd/...

image: ## Build the image with Docker
	docker build --build-arg VERSION=$(VERSION) -t $(IMAGE) .

demo: ## Take claims through their life on a real control plane
	@go run -tags grpcnotrace ./test/demo

cluster: ## Leave the demo's set-up running
	@go run -tags grpcnotrace ./test/demo -keep

# The tests leave vet to the lint target, which would otherwise run it twice more.
# What only computes is niced, so that under make -j it fills the waits of the other tests.
test: test-unit test-e2e ## Run every test that needs neither root nor upstream's binaries

test-unit: ## Run the unit tests
	nice -n 19 $(TEST) ./pkg/...

# One package at a time: each has a control plane of its own.
test-e2e: ## Test the built binaries on a real control plane
	$(TEST) -count=1 -p 1 -timeout 20m ./test/...

test-race: ## Run the unit tests, the scenarios and the chaos runs with the race detector
	CGO_ENABLED=1 go test -vet=off -race ./pkg/...
	OUTRIGGER_RACE=1 $(TEST) -count=1 -p 1 -timeout 40m ./test/chaos ./test/e2e ./test/faults ./test/resize ./test/snapshots ./test/stalls ./test/plugin \
		./test/advice

test-peer: ## Compare and mix with upstream's binaries in PEER_BIN
	go test -vet=off -count=1 -tags grpcnotrace,peer -timeout 20m -p 1 ./test/peer ./test/plugin
	OUTRIGGER_SNAPSHOT_CONTROLLER=peer $(TEST) -count=1 ./test/snapshots

test-drivers: ## Run ceph-csi and democratic-csi, beside upstream: CEPH_CSI, DEMOCRATIC_CSI, DEMOCRATIC_CSI_CHARTS, PEER_BIN
	go test -vet=off -count=1 -tags grpcnotrace,drivers -v -timeout 60m ./test/drivers

test-node: ## Install the chart on a real kubelet (root only)
	$(MAKE) release VERSION=v0.0.0-rc.0 REGISTRY=localhost ONLY_AMD64=$$(test $$(go env GOARCH) = amd64 && echo true || echo false)
	go test -vet=off -count=1 -tags node -v -timeout 20m ./test/node -run OnARealNode

# Each run needs a node of its own. The programs come first, since the node has no network.
test-conformance: export KUBE_VERSION ?= $(lastword $(KUBE_VERSIONS))
test-conformance: ## Run Kubernetes' storage suite on a real kubelet (root only): DRIVERS, PEER_BIN
	go run ./test/cmd/tools e2e.test ginkgo agnhost
	for driver in $(DRIVERS); do \
		go test -vet=off -count=1 -tags grpcnotrace,node -v -timeout 90m ./test/node -run StorageSuiteWith$$driver $(ARGS) || exit; \
	done

test-versions: ## Run test-e2e on each Kubernetes in KUBE_VERSIONS, which may have to be built
	for version in $(KUBE_VERSIONS); do \
		KUBE_VERSION=$$version go run ./test/cmd/tools kube-apiserver kube-controller-manager kube-scheduler kubectl && \
		KUBE_VERSION=$$version $(MAKE) test-e2e || exit; \
	done

release: ## Build the images, the chart and the plugin into dist/: VERSION, REGISTRY
	$(RELEASE_ENV) go run ./release -check
	tools=$$(go run ./test/cmd/tools goreleaser helm) && export PATH="$$tools:$$PATH" $(RELEASE_ENV) && \
		goreleaser release --snapshot --clean --parallelism 1 --timeout 1h && go run ./release

test-release: release ## Build a release twice, compare the two, and install from it: VERSION
	cp dist/checksums.txt bin/checksums.txt
	$(MAKE) release
	cmp dist/checksums.txt bin/checksums.txt
	$(RELEASE_ENV) go test -vet=off -count=1 -tags release -timeout 20m ./test/release

publish: ## Push and sign the release in dist/, with skopeo, cosign and gh: VERSION, REGISTRY
	for archive in dist/*_$(VERSION).oci.tar; do \
		image=$(REGISTRY)/$$(basename $$archive _$(VERSION).oci.tar); \
		skopeo copy --all --digestfile dist/digest oci-archive:$$archive docker://$$image:$(VERSION) && \
		cosign sign --yes $$image@$$(cat dist/digest) || exit; \
	done
	cd dist && cosign sign-blob --yes --bundle checksums.txt.bundle checksums.txt
	cd dist && gh release create $(VERSION) --verify-tag --generate-notes checksums.txt checksums.txt.bundle $$(cut -c67- checksums.txt)

chaos: ## Random lifecycles under faults: SEED, LIFECYCLES, KILLS, ARGS
	go run -tags grpcnotrace ./test/chaos -seed $(SEED) -lifecycles $(LIFECYCLES) -kills $(KILLS) $(ARGS)

bench: ## Measure, beside upstream if PEER_BIN is set: SCENARIOS, ARGS
	go run -tags grpcnotrace ./test/bench -scenarios $(SCENARIOS) $(ARGS)

fuzz: ## Fuzz the journal's decoder and the template parser
	go test ./pkg/internal/journal -run '^$$' -fuzz FuzzDecode -fuzztime 30s
	go test ./pkg/internal/translate -run '^$$' -fuzz FuzzTemplate -fuzztime 30s

lint: ## Run go vet and golangci-lint on all code
	nice -n 19 go vet -tags $(TAGS) ./...
	$(WITH_TOOLS) nice -n 19 golangci-lint run --build-tags $(TAGS) --timeout 15m

vulncheck: ## Look for published vulnerabilities in what the programs call; it needs Go's online database
	go run golang.org/x/vuln/cmd/govulncheck@v1.10.0 -tags grpcnotrace ./cmd/...

generate: ## Rewrite deploy/ and the reference in docs/
	go mod tidy
	$(TEST) ./pkg/app -run TestFlagTableIsCurrent -count=1 -update
	go run -tags grpcnotrace ./pkg/internal/roles/generate
	go run ./test/cmd/valuesdoc
	go run -tags grpcnotrace ./test/cmd/referencedoc
	$(WITH_TOOLS) helm template outrigger charts/outrigger --namespace outrigger \
		--set driver.name=csi.example.com --set driver.image=example.com/csi-driver:1.0 > deploy/outrigger.yaml

drift: generate ## Fail if a generated file differs from the committed one
	git diff --exit-code HEAD -- $(GENERATED)
