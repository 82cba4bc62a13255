package tools

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strings"
)

const (
	// usualKubernetes is the newest release that every source of programs has as a binary.
	usualKubernetes = "1.34.3"
	// NewestKubernetes and Etcd are the releases that the modules in test/programs build.
	NewestKubernetes, Etcd = "1.37.3", "3.6.17"
)

// AskedKubernetes returns the release that KUBE_VERSION asks for, if any.
func AskedKubernetes() string { return os.Getenv("KUBE_VERSION") }

// Kubernetes returns the release that the tests run on.
func Kubernetes() string { return cmp.Or(AskedKubernetes(), usualKubernetes) }

// Tool says where one program comes from.
type Tool struct {
	Name, Version string
	// Program is its name in its package, if that is not Name.
	Program string
	// Exact says that no other version will do, so that PATH is not searched.
	Exact bool
	// Conda is its package on conda-forge, with a version, if it has one.
	Conda string
	// URL is its makers' release: the program, or a .tar.gz that holds it.
	URL string
	// ChecksumURL gives the SHA-256 of that file, alone or in sha256sum's format.
	ChecksumURL string
	// Source builds it if no binary can be installed. It is empty for most.
	Source Source
}

// Source says how to build a program.
type Source struct {
	// Module is a folder of [Finder.Modules], whose go.mod requires Package.
	Module, Package string
	LinkerFlags     string
	// IsTest says that the program is the package's test.
	IsTest bool
}

func (t Tool) program() string { return cmp.Or(t.Program, t.Name) }

// Catalog returns the programs that can be installed.
func Catalog() []Tool {
	const lint, releaser = "2.12.2", "2.11.2"
	platform := runtime.GOOS + "-" + runtime.GOARCH
	etcdRelease := "https://github.com/etcd-io/etcd/releases/download/v" + Etcd + "/"
	helm := func(name, version string) Tool {
		url := "https://get.helm.sh/helm-v" + version + "-" + platform + ".tar.gz"
		return Tool{Name: name, Program: "helm", Version: version, Conda: "kubernetes-helm=" + version, URL: url, ChecksumURL: url + ".sha256sum"}
	}
	releaserRelease := "https://github.com/goreleaser/goreleaser/releases/download/v" + releaser + "/"
	lintRelease := "https://github.com/golangci/golangci-lint/releases/download/v" + lint + "/golangci-lint-" + lint
	return []Tool{
		// The etcd of conda-forge and of Debian is 3.4, with which the API server reads in another way than in a real cluster.
		{
			Name:        "etcd",
			Version:     Etcd,
			Exact:       true,
			URL:         etcdRelease + "etcd-v" + Etcd + "-" + platform + ".tar.gz",
			ChecksumURL: etcdRelease + "SHA256SUMS",
			Source:      Source{Module: "etcd", Package: "go.etcd.io/etcd/server/v3"},
		},
		kube("kube-apiserver", "kubernetes-server"),
		kube("kube-controller-manager", "kubernetes-server"),
		kube("kube-scheduler", "kubernetes-server"),
		kube("kubelet", "kubernetes-node"),
		kube("kubectl", "kubernetes-client"),
		kubeTest("e2e.test", Source{Package: "k8s.io/kubernetes/test/e2e", IsTest: true}),
		kubeTest("ginkgo", Source{Package: "github.com/onsi/ginkgo/v2/ginkgo"}),
		// Its makers publish it only inside an image.
		{Name: "agnhost", Version: NewestKubernetes, Source: Source{Module: "kubernetes", Package: "k8s.io/kubernetes/test/images/agnhost"}},
		helm("helm", "4.2.0"),
		helm("helm3", "3.19.0"),
		{
			Name:        "goreleaser",
			Version:     releaser,
			Conda:       "goreleaser=" + releaser,
			URL:         releaserRelease + "goreleaser_Linux_" + strings.Replace(runtime.GOARCH, "amd64", "x86_64", 1) + ".tar.gz",
			ChecksumURL: releaserRelease + "checksums.txt",
		},
		{
			Name:        "golangci-lint",
			Version:     lint,
			Conda:       "golangci-lint=" + lint,
			URL:         lintRelease + "-" + platform + ".tar.gz",
			ChecksumURL: lintRelease + "-checksums.txt",
		},
	}
}

func kube(name, condaPackage string) Tool {
	release := Kubernetes()
	url := fmt.Sprintf("https://dl.k8s.io/release/v%s/bin/%s/%s/%s", release, runtime.GOOS, runtime.GOARCH, name)
	tool := Tool{
		Name: name, Version: release, Exact: AskedKubernetes() != "",
		Conda: condaPackage + "=" + release, URL: url, ChecksumURL: url + ".sha256",
	}
	if release == NewestKubernetes {
		tool.Source = Source{Module: "kubernetes", Package: "k8s.io/kubernetes/cmd/" + name, LinkerFlags: versionFlags(release)}
	}
	return tool
}

// kubeTest is a program of Kubernetes' own test suite.
func kubeTest(name string, source Source) Tool {
	release := Kubernetes()
	url := fmt.Sprintf("https://dl.k8s.io/v%s/kubernetes-test-%s-%s.tar.gz", release, runtime.GOOS, runtime.GOARCH)
	tool := Tool{Name: name, Version: release, Exact: true, URL: url, ChecksumURL: url + ".sha256"}
	if release == NewestKubernetes {
		source.Module, source.LinkerFlags = "kubernetes", versionFlags(release)
		tool.Source = source
	}
	return tool
}

// versionFlags tell a Kubernetes program its release, by which it chooses its APIs and feature gates.
func versionFlags(release string) string {
	const variable = "-X k8s.io/component-base/version."
	numbers := strings.Split(release, ".")
	return strings.Join([]string{
		variable + "gitVersion=v" + release, variable + "gitMajor=" + numbers[0], variable + "gitMinor=" + numbers[1],
	}, " ")
}
