package app

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

var update = flag.Bool("update", false, "rewrite docs/flags.md")

func parse(t *testing.T, line string) *options {
	t.Helper()
	o, err := parseOptions(roles.All(), "outrigger", strings.Fields(line))
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	return o
}

func tuningOf(o *options, name string) role.Tuning {
	return *o.roles[slices.Index(o.specs.Names(role.Any), name)].tuning
}

func TestEveryFlagOfUpstreamsIsAcceptedInItsForm(t *testing.T) {
	flags := newOptions(roles.All()).flags
	names := role.UpstreamFlags + " " + role.RetiredFlags
	for _, spec := range roles.All() {
		if spec.Upstream != nil {
			names += " " + spec.Upstream.Flags
		}
	}
	for name, isBool := range names.All() {
		if found := flags.Lookup(name); found == nil || isBool != (found.NoOptDefVal != "") {
			t.Errorf("--%s, which is a boolean for upstream: %t, is %+v here", name, isBool, found)
		}
	}
}

func TestARolesOwnFlagBeatsTheSharedOneWhichBeatsUpstreamsDefault(t *testing.T) {
	for line, want := range map[string]string{
		"":                                    "10s 15s 100 10",
		"-timeout 1m --worker-threads=7":      "1m0s 1m0s 7 7",
		"--attacher-timeout=2s --timeout=1m":  "1m0s 2s 100 10",
		"--timeout=1s --timeout=2s":           "2s 2s 100 10",
		"--csiTimeout=3s -v5":                 "3s 3s 100 10",
		"--provisioner_worker_threads=1 -v 2": "10s 15s 1 10",
		"--volume-name-uuid-length -1 --leader-election true": "10s 15s 100 10",
	} {
		o := parse(t, line)
		got := fmt.Sprint(tuningOf(o, "provisioner").Timeout, tuningOf(o, "attacher").Timeout, tuningOf(o, "provisioner").Workers,
			tuningOf(o, "attacher").Workers)
		if got != want {
			t.Errorf("%q gives %s, want %s", line, got, want)
		}
	}
}

func TestRemovedFlagsAndGatesMakeOneWarning(t *testing.T) {
	o := parse(
		t,
		"--enable-leader-election --logtostderr --connection-timeout 5s --feature-gates=HonorPVReclaimPolicy=true,Topology=false "+
			"--feature-gates=AllAlpha=true",
	)
	if len(o.flags.Warnings()) != 1 || strings.Count(o.flags.Warnings()[0], "(ignored)") != 3 || !o.election.enabled {
		t.Errorf("election %t, warnings %q", o.election.enabled, o.flags.Warnings())
	}
	if o.gates.given.Enabled(gateTopology()) || !o.gates.given.Enabled(o.specs[0].Gates[0]) {
		t.Errorf("the gates were not merged: %v", o.gates)
	}
}

func TestDerivedDefaults(t *testing.T) {
	o := parse(t, "--timeout=20m --provisioner-timeout=5s --kube-api-burst=50 --max-in-flight=3,delete=1 --retry-interval-start=1h")
	if o.lateCallWait(tuningOf(o, "provisioner")) != 5*time.Second || o.lateCallWait(tuningOf(o, "attacher")) != time.Minute ||
		o.api.qps != 5 ||
		tuningOf(o, "attacher").Backoff.Max != time.Hour {
		t.Errorf(
			"late waits %s and %s, qps %v, backoff %v",
			o.lateCallWait(tuningOf(o, "provisioner")),
			o.lateCallWait(tuningOf(o, "attacher")),
			o.api.qps,
			tuningOf(o, "attacher").Backoff,
		)
	}
	if limits := o.driver.limits.InFlight; limits[driver.OpPublish] != 3 || limits[driver.OpDelete] != 1 {
		t.Errorf("limits %v", limits)
	}
}

func TestABadValueIsOneLineThatNamesTheFlag(t *testing.T) {
	t.Setenv("NODE_NAME", "")
	for _, line := range []string{
		"--timeout=10", "--timeout=0", "--attacher-worker-threads=0", "--resync=-1s", "--journal=on", "--controllers=sizer", "--controllers=",
		"--feature-gates=Topolgy=true", "--feature-gates=Topology", "--max-in-flight=list=1", "--max-in-flight=1.5", "--max-calls-per-second=NaN",
		"--volume-name-prefix=PVC", "--volume-name-uuid-length=40", "--csi-address=tcp://a:1", "--http-endpoint=8080", "--metrics-path=/healthz",
		"--metrics-address=:1 --http-endpoint=:2", "--leader-election-labels=a=b", "--leader-election-renew-deadline=20s --leader-election",
		"--journal-namespace=$(NS)", "--node-deployment", "--timeuot=1s", "--max-entries=3000000000",
		"--controllers=none", "--controllers=none,attacher --health-port=1", "--health-port=70000", "--liveness-endpoint=9808",
		"--health-port=1 --liveness-endpoint=:2", "--snapshot-name-prefix= --controllers=all", "--workers=0 --controllers=all",
		"--groupsnapshot-name-uuid-length=33 --controllers=all", "--resizer-workers=0 --controllers=all",
	} {
		name, _, _ := strings.Cut(line, "=")
		_, err := parseOptions(roles.All(), "outrigger", strings.Fields(line))
		if err == nil || !strings.Contains(err.Error(), name) ||
			strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: got %v", line, err)
		}
	}
	if _, err := parseOptions(roles.All(), "outrigger", []string{"--leader-election", "false"}); err == nil {
		t.Error(`"--leader-election false" switched election on without a word`)
	}
}

func TestFlagTableIsCurrent(t *testing.T) {
	const path = "../../docs/flags.md"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	want := "# Flags\n\n<!-- Generated by `make generate` from the sidecar's --help, in pkg/app. -->\n\n" +
		regexp.MustCompile(`--\w[\w-]*|\b[A-Z]+_[A-Z]+\b`).ReplaceAllString(usage, "`$0`") +
		"## All flags\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
	newOptions(roles.All()).flags.VisitAll(func(f *pflag.Flag) {
		value := "`" + strings.Trim(f.DefValue, "[]") + "`"
		if derived := f.DefValue == "0s" || f.Name == "worker-threads" || f.Name == "kube-api-qps"; derived || value == "``" {
			value = ""
		}
		if !f.Hidden && f.Usage == "" {
			t.Errorf("--%s has no description", f.Name)
		}
		if !f.Hidden {
			want += fmt.Sprintf("| `--%s` | %s | %s |\n", f.Name, value, strings.NewReplacer("|", `\|`, "\n", " ").Replace(f.Usage))
		}
	})
	if *update {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if string(page) != want {
		t.Errorf("%s is out of date; run make generate", path)
	}
}

func TestTheResizerAndTheSnapshotterTakeUpstreamsNamesOfTheSharedFlags(t *testing.T) {
	for line, want := range map[string]string{
		"":                               "100 10 10, 15m0s 10m0s 15m0s, false false",
		"--workers=7 --resync-period=1h": "100 7 10, 15m0s 1h0m0s 1h0m0s, false false",
		"--workers=7 --worker-threads=3": "3 7 3, 15m0s 10m0s 15m0s, false false",
		"--workers=7 --resizer-worker-threads=2 --resync-period=1h --snapshotter-resync-period=2h": "100 2 10, 15m0s 1h0m0s 2h0m0s, false false",
		"--extra-create-metadata":             "100 10 10, 15m0s 10m0s 15m0s, true true",
		"--provisioner-extra-create-metadata": "100 10 10, 15m0s 10m0s 15m0s, true false",
	} {
		o := parse(t, "--controllers=all "+line)
		p, r, s := tuningOf(o, "provisioner"), tuningOf(o, "resizer"), tuningOf(o, "snapshotter")
		got := fmt.Sprintf("%d %d %d, %s %s %s, %t %t",
			p.Workers, r.Workers, s.Workers, p.Resync, r.Resync, s.Resync, p.ExtraMetadata, s.ExtraMetadata)
		if got != want {
			t.Errorf("%q gives %s, want %s", line, got, want)
		}
	}
}

func TestAFlagOfARoleThatDoesNotRunIsAnErrorThatNamesControllers(t *testing.T) {
	for _, line := range []string{"--workers=1", "--resync-period=1m", "--snapshotter-timeout=1m --controllers=resizer",
		"--extra-modify-metadata"} {
		if _, err := parseOptions(roles.All(), "outrigger", strings.Fields(line)); err == nil || !strings.Contains(err.Error(), "--controllers") {
			t.Errorf("%s: got %v", line, err)
		}
	}
	parse(t, "--controllers=snapshotter --resync-period=1m --max-entries=3 --recycler-image=x")
}

func TestAllIsEveryRoleThatFitsButTheRecycler(t *testing.T) {
	t.Setenv("NODE_NAME", "n1")
	for line, want := range map[string]string{
		"":                                    "provisioner attacher",
		"--controllers=all":                   "provisioner attacher resizer snapshotter",
		"--controllers=all,recycler":          "provisioner attacher resizer snapshotter recycler",
		"--controllers=all --node-deployment": "provisioner snapshotter",
	} {
		var got []string
		for _, r := range parse(t, line).chosenRoles() {
			got = append(got, r.spec.Name)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%q runs %q, want %s", line, got, want)
		}
	}
}
