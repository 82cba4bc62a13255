package app

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// The values of --journal.
const (
	journalAuto     = "auto"
	journalRequired = "required"
	journalOff      = "off"
)

// The words of --controllers that are no role.
const (
	controllersAll  = "all"
	controllersNone = "none"
)

// options is the command line.
type options struct {
	flags *role.Flags
	specs role.List
	// roles has one entry for each of the specs, whether or not it runs.
	roles       []*configuredRole
	controllers []string
	// tuning is for the roles that have no defaults of their own.
	tuning role.Tuning

	// standsInFor is the role, or the liveness probe, whose upstream program has this one's name. It is "" if there is none.
	standsInFor string

	version        bool
	gates          gateFlag
	logging        *logsapi.LoggingConfiguration
	nodeDeployment bool
	automaxprocs   bool

	driver   driverOptions
	api      apiOptions
	http     httpOptions
	liveness livenessOptions
	election electionOptions
	journal  journalOptions
}

// configuredRole is a role with the values of its flags.
type configuredRole struct {
	spec   role.Spec
	role   role.Role
	tuning *role.Tuning
	// flags are the names of those that it has added.
	flags []string
}

type driverOptions struct {
	socket       string
	limits       driver.Limits
	maxLogLength int
	lateCallWait time.Duration
}

type apiOptions struct {
	kubeconfig, master string
	qps                float32
	burst              int
	secretTTL          time.Duration
}

type httpOptions struct {
	endpoint, metricsAddress, metricsPath string
	pprof                                 bool
}

type electionOptions struct {
	enabled                             bool
	namespace                           string
	labels                              labelMap
	duration, renew, retry, driverGrace time.Duration
}

type journalOptions struct {
	mode, namespace string
	giveUpAfter     time.Duration
}

func newOptions(specs role.List) *options {
	o := &options{flags: role.NewFlags(), specs: specs, gates: newGateFlag(specs), logging: logsapi.NewLoggingConfiguration()}
	f := o.flags
	o.bindGeneral(f)
	o.driver.bind(f)
	o.api.bind(f)
	o.http.bind(f)
	o.liveness.bind(f)
	o.election.bind(f)
	o.journal.bind(f)
	o.bindRoles(f)
	logsapi.AddFlags(o.logging, f.FlagSet)
	bindRetired(f)
	return o
}

func (o *options) bindGeneral(f *role.Flags) {
	f.BoolVar(&o.version, "version", false, "Print the version and exit.")
	f.StringSliceVar(&o.controllers, "controllers", o.specs.Names(role.IsDefault),
		"The roles to run: "+strings.Join(o.specs.Names(role.Any), ", ")+". The word all means "+strings.Join(o.specs.Names(role.IsInAll), ", ")+
			", as far as the driver supports them. With none, only the liveness probe runs.")
	f.Var(&o.gates, "feature-gates", "Name=true|false pairs. "+o.gates.help())
	f.BoolVar(&o.nodeDeployment, "node-deployment", false, "Serve only the node named in NODE_NAME, for node-local storage.")
	f.BoolVar(&o.automaxprocs, "automaxprocs", false,
		"Use as many threads as the container's CPU limit allows. Otherwise one runs Go code, unless GOMAXPROCS is set.")
	f.Check(o.checkControllers)
	f.Check(o.checkRoleFlags)
	f.Check(o.checkNodeDeployment)
}

func (o *driverOptions) bind(f *role.Flags) {
	f.StringVar(&o.socket, "csi-address", "/run/csi/socket", "The driver's socket, as a path or a unix:// URL.")
	f.DurationVar(&o.lateCallWait, "late-call-wait", 0,
		"How long an unanswered call may still take effect; its opposite waits that long. By default the role's timeout, and at most 1m.")
	f.Var(&opLimits{values: &o.limits.InFlight, whole: true}, "max-in-flight",
		"Most calls at once, as create=N,delete=N, or one number for each operation. The operations are "+listOps()+".")
	f.BoolVar(&o.limits.Adaptive, "adaptive-concurrency", false,
		"Find how many calls of each kind each class serves at once. --worker-threads and --max-in-flight, if given, stay ceilings.")
	f.Var(&opLimits{values: &o.limits.PerSecond}, "max-calls-per-second", "Most calls a second, in the same form. Fractions are allowed.")
	f.IntVar(&o.maxLogLength, "max-grpc-log-length", -1, "Most bytes of each request and reply that are logged from -v=5. -1 is no limit.")
	f.MayBeNegative("max-grpc-log-length")
	f.Check(o.check)
}

func (o *apiOptions) bind(f *role.Flags) {
	f.StringVar(&o.kubeconfig, "kubeconfig", "", "A kubeconfig file, for running outside the cluster. The variable KUBECONFIG beats it.")
	f.StringVar(&o.master, "master", "", "The API server's URL, in place of the kubeconfig's.")
	f.Float32Var(&o.qps, "kube-api-qps", 0,
		"Requests per second to the API server, for each role. Unlimited unless this or --kube-api-burst is given; then 5 by default.")
	f.IntVar(&o.burst, "kube-api-burst", 10, "Requests that may exceed --kube-api-qps at once.")
	f.DurationVar(&o.secretTTL, "secret-cache-ttl", 10*time.Second,
		"How long a Secret is reused before it is read again. With 0, no copy is kept for a clean-up after it has gone.")
	f.MayBeNegative("kube-api-qps")
	f.Positive("kube-api-burst")
}

func (o *httpOptions) bind(f *role.Flags) {
	f.StringVar(&o.endpoint, "http-endpoint", "", "The address for metrics and health checks, such as :8080. None by default.")
	f.StringVar(&o.metricsAddress, "metrics-address", "", "The older name of --http-endpoint.")
	f.StringVar(&o.metricsPath, "metrics-path", "/metrics", "The path of the metrics.")
	f.BoolVar(&o.pprof, "enable-pprof", false, "Serve Go's profiles under /debug/pprof/.")
	f.Check(o.check)
}

func (o *electionOptions) bind(f *role.Flags) {
	f.BoolVar(&o.enabled, "leader-election", false, "Elect one replica for each role, on upstream's Leases.")
	f.NamespaceVar(&o.namespace, "leader-election-namespace", "The Leases' namespace. By default the pod's.")
	f.DurationVar(&o.duration, "leader-election-lease-duration", 15*time.Second, "How long a standby waits for a silent leader.")
	f.DurationVar(&o.renew, "leader-election-renew-deadline", 10*time.Second, "How long a leader goes on without a renewal.")
	f.DurationVar(&o.retry, "leader-election-retry-period", 5*time.Second, "How often the leader renews.")
	f.Var(&o.labels, "leader-election-labels", "Labels for the Leases, as key:value,key:value.")
	f.DurationVar(&o.driverGrace, "driver-down-grace", 30*time.Second,
		"How long a leader keeps its Leases while its driver is down, and how long a driver may answer no call before it counts as down.")
	f.Positive("leader-election-lease-duration", "leader-election-renew-deadline", "leader-election-retry-period")
	f.Check(o.check)
}

func (o *journalOptions) bind(f *role.Flags) {
	f.StringVar(&o.mode, "journal", journalAuto,
		"auto, required or off. Without permissions for its ConfigMap, auto warns and keeps a smaller journal in a Lease, or else none.")
	f.NamespaceVar(&o.namespace, "journal-namespace", "The journal's namespace. By default the pod's, else the kubeconfig's.")
	f.DurationVar(&o.giveUpAfter, "journal-give-up-after", time.Hour,
		"How long a request is repeated against errors after its claim has gone or moved on, and a detach after its attachment has vanished.")
	f.Check(o.check)
}

// lateCallWait is --late-call-wait for a role.
func (o *options) lateCallWait(tuning role.Tuning) time.Duration {
	if o.flags.Changed("late-call-wait") {
		return o.driver.lateCallWait
	}
	return min(tuning.Timeout, time.Minute)
}

// longestTimeout is for the calls that belong to no role.
func (o *options) longestTimeout() (longest time.Duration) {
	for _, r := range o.roles {
		if r.spec.Default || o.isAskedFor(r.spec) {
			longest = max(longest, r.tuning.Timeout)
		}
	}
	return longest
}

func (o *options) checkControllers() error {
	known := append(o.specs.Names(role.Any), controllersAll, controllersNone)
	if len(o.controllers) == 0 {
		return fmt.Errorf("--controllers is empty; name at least one of %s", strings.Join(known, ", "))
	}
	for i, given := range o.controllers {
		o.controllers[i] = strings.TrimSpace(given)
		if !slices.Contains(known, o.controllers[i]) {
			return fmt.Errorf("--controllers has the unknown role %q; the roles are %s", given, strings.Join(known, ", "))
		}
	}
	switch {
	case !o.runsNoRole():
		return nil
	case len(o.controllers) > 1:
		return errors.New("--controllers has none beside a role; drop one of them")
	case slices.ContainsFunc(o.specs, o.isTurnedOn):
		return fmt.Errorf("--controllers is none, but a flag turns on the %s; name that role instead", o.specs.Names(o.isTurnedOn)[0])
	case o.liveness.endpoint == "" && o.liveness.port == 0:
		return errors.New("--controllers=none leaves nothing to do; add --liveness-endpoint")
	}
	return nil
}

func (o *options) runsNoRole() bool { return slices.Contains(o.controllers, controllersNone) }

func (o *options) isNamed(spec role.Spec) bool {
	return o.flags.Changed("controllers") && slices.Contains(o.controllers, spec.Name)
}

// isAskedFor reports whether the command line means a role: by name, by default, by all, by its flag or by one that it runs with.
func (o *options) isAskedFor(spec role.Spec) bool {
	byAll := slices.Contains(o.controllers, controllersAll) && role.IsInAll(spec)
	return slices.Contains(o.controllers, spec.Name) || byAll || o.isTurnedOn(spec) || o.comesAlong(spec)
}

// comesAlong reports whether a role is asked for only through another.
func (o *options) comesAlong(spec role.Spec) bool {
	other, has := o.specs.Named(spec.RunsWith)
	return has && o.isAskedFor(other) && !o.isNamed(spec)
}

func (o *options) isTurnedOn(spec role.Spec) bool {
	flag := o.flags.Lookup(spec.TurnedOnBy)
	return flag != nil && flag.Value.String() != flag.DefValue
}

// checkRoleFlags catches a container that was given a sidecar's flags and not its role, and so would quietly do nothing.
func (o *options) checkRoleFlags() error {
	for _, r := range o.roles {
		if !r.spec.StrictFlags {
			continue
		}
		for _, name := range r.flags {
			usesIt := func(other *configuredRole) bool {
				return o.isAskedFor(other.spec) && slices.Contains(other.flags, name)
			}
			if o.flags.Changed(name) && !slices.ContainsFunc(o.roles, usesIt) {
				return fmt.Errorf("--%s is for the %s, which does not run; add %[2]s to --controllers, or drop the flag", name, r.spec.Name)
			}
		}
	}
	return nil
}

func (o *options) checkNodeDeployment() error {
	switch {
	case !o.nodeDeployment:
		return nil
	case os.Getenv("NODE_NAME") == "":
		return errors.New("--node-deployment needs the variable NODE_NAME; set it from spec.nodeName")
	case o.election.enabled:
		return errors.New("--node-deployment and --leader-election are both set, which would let only one node work; drop --leader-election")
	}
	for _, r := range o.chosenRoles() {
		if r.spec.OnNode == role.NeverOnNode {
			return fmt.Errorf("--controllers names the %s, which cannot run under --node-deployment; run it in a Deployment of its own",
				r.spec.Name)
		}
	}
	return nil
}

// chosenRoles returns the roles that the command line asks for.
func (o *options) chosenRoles() []*configuredRole {
	return slices.DeleteFunc(slices.Clone(o.roles), func(r *configuredRole) bool {
		unfitDefault := !o.isNamed(r.spec) && o.nodeDeployment && r.spec.OnNode != role.AlsoOnNode
		return unfitDefault || !o.isAskedFor(r.spec)
	})
}

func (o *driverOptions) check() (err error) {
	if o.socket, err = driver.SocketPath(o.socket); err != nil {
		return fmt.Errorf("--csi-address: %w", err)
	}
	return nil
}

func (o *httpOptions) check() error {
	if o.endpoint != "" && o.metricsAddress != "" {
		return errors.New("--http-endpoint and --metrics-address are both set; keep --http-endpoint")
	}
	for name, address := range map[string]string{"http-endpoint": o.endpoint, "metrics-address": o.metricsAddress} {
		if _, _, err := net.SplitHostPort(address); address != "" && err != nil {
			return fmt.Errorf("--%s is %q; it must be host:port or :port", name, address)
		}
	}
	isPath := strings.HasPrefix(o.metricsPath, "/") && !strings.ContainsAny(o.metricsPath, "{} \t")
	if !isPath || slices.Contains([]string{pathLive, pathReady, pathElection, pathProfiles}, o.metricsPath) {
		return fmt.Errorf("--metrics-path is %q; it must be a path of its own, such as /metrics", o.metricsPath)
	}
	return nil
}

func (o *electionOptions) check() error {
	const tooShort = "--leader-election-%s (%s) must be longer than --leader-election-%s (%s)"
	switch {
	case o.enabled && o.duration <= o.renew:
		return fmt.Errorf(tooShort, "lease-duration", o.duration, "renew-deadline", o.renew)
	case o.enabled && o.renew <= o.retry:
		return fmt.Errorf(tooShort, "renew-deadline", o.renew, "retry-period", o.retry)
	}
	return nil
}

func (o *journalOptions) check() error {
	if !slices.Contains([]string{journalAuto, journalRequired, journalOff}, o.mode) {
		return fmt.Errorf("--journal is %q; it must be auto, required or off", o.mode)
	}
	return nil
}
