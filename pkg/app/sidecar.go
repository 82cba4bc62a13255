package app

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/leader"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// sidecar is the roles, and all that depends on the driver's capabilities: permissions, caches and
// the roles' metrics. It outlives the roles' terms, and is replaced when the capabilities change.
type sidecar struct {
	lasting
	driver   *driver.Driver
	registry *prometheus.Registry
	// restarted says that this is not the process's first. What would be a mistake
	// at the start then stops only the part that it concerns.
	restarted bool

	// Set during the start.
	scope   cluster.Scope
	access  cluster.Access
	roles   []*grantedRole
	sealKey []byte
	off     []offRole
	cluster *cluster.Cluster
	events  *report.Events
	leaders atomic.Pointer[leader.Set] // nil until the caches are loaded
	// unready is why something that was asked for does not run, or nil.
	unready atomic.Pointer[error]
}

// runUntilOutdated returns nil once the roles have stopped, for good or to be started again.
func (s *sidecar) runUntilOutdated(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		select {
		case <-s.driver.Outdated():
			klog.FromContext(ctx).Info("The driver's capabilities have changed; restarting the roles",
				"before", s.driver.Capabilities, "now", s.connection.Latest().Capabilities)
			stop()
		case <-ctx.Done():
		}
	}()

	err := s.run(ctx)
	if err == nil || ctx.Err() != nil {
		return nil
	}
	if !s.restarted {
		return err
	}
	s.reportUnready(ctx, "The roles cannot run until the driver's capabilities change again", err)
	<-ctx.Done()
	return nil
}

func (s *sidecar) run(ctx context.Context) error {
	services := newServices(ctx)
	defer services.stop()
	if err := s.findScope(ctx); err != nil {
		return err
	}
	if err := s.checkAccess(ctx); err != nil {
		return err
	}
	if err := s.findSealKey(ctx); err != nil {
		return err
	}

	shared := s.api.limited()
	secrets := cluster.NewSecrets(services.ctx, shared.CoreV1(), s.options.api.secretTTL)
	s.cluster = cluster.New(shared, secrets, s.scope, s.cachedResources()...)
	s.events = report.NewEvents(s.api.limited().CoreV1(), s.driver.Name+report.SourceSuffix, s.identity)
	leaders, err := s.startRoles(services)
	if err != nil {
		return err
	}
	if len(s.off) > 0 {
		ctx = s.untilGranted(ctx)
	}
	leaders.ObserveLeases(ctx)
	services.run(s.cluster.Run)
	services.run(s.events.Run)
	if s.cluster.WaitLoaded(ctx) != nil {
		return nil // ctx has ended, which is a stop and no failure
	}

	s.leaders.Store(leaders)
	klog.FromContext(ctx).Info("Ready", "version", s.version, "driver", s.driver.Name, "roles", s.roleNames(), "identity", s.identity)
	leaders.Run(ctx)
	// With every role off, Run returns at once.
	<-ctx.Done()

	flush, cancel := context.WithTimeout(services.ctx, time.Second)
	defer cancel()
	s.events.Flush(flush)
	return nil
}

// reportUnready logs a cause, and makes the readiness check fail with it.
func (s *sidecar) reportUnready(ctx context.Context, consequence string, cause error) {
	klog.FromContext(ctx).Error(cause, consequence)
	if earlier := s.unready.Load(); earlier != nil {
		cause = errors.Join(*earlier, cause)
	}
	s.unready.Store(&cause)
}

// ready returns nil if the roles run or stand by. One that is off does not count unless all are: an unready
// pod would hold up a rollout, and with it the roles that work.
func (s *sidecar) ready() error {
	if err := s.driver.Ready(); err != nil {
		return err
	}
	if cause := s.unready.Load(); cause != nil {
		return *cause
	}
	if s.leaders.Load() == nil {
		return errors.New("waiting for the API server")
	}
	if len(s.roles) == 0 {
		return errors.Join(s.whyOff()...)
	}
	return nil
}

func (s *sidecar) findScope(ctx context.Context) error {
	name := s.driver.Name
	s.scope = cluster.Scope{
		Driver: name, InTree: translate.InTreePlugin(name),
		Handle: func(pv *corev1.PersistentVolume) string { return translate.Handle(pv, name) },
	}
	if !s.options.nodeDeployment {
		return nil
	}
	s.scope.Node = os.Getenv("NODE_NAME")
	err := persist(ctx, "Cannot ask the driver about its node", func() (err error) {
		s.scope.Topology, err = driver.Client{Driver: s.driver, Timeout: s.options.longestTimeout()}.NodeTopology(ctx)
		return err
	})
	if err == nil && (len(s.scope.Topology) == 0 || !s.facts().Topology) {
		// Every node would take every PV for its own, and "not found here" for "deleted".
		return errors.New("--node-deployment needs the Topology gate and a driver that reports its node's topology; " +
			"without them no node can tell its own volumes")
	}
	return err
}

// startRoles gives each role its Env, and returns their election. Services run until the roles have stopped.
func (s *sidecar) startRoles(services *services) (*leader.Set, error) {
	// The provisioning library writes to client-go's scheme when it is made, and any request reads that scheme without a lock.
	release := services.hold()
	defer release()

	e := s.options.election
	cfg := leader.Config{
		Identity: s.identity, Labels: e.labels, LeaseDuration: e.duration, RenewDeadline: e.renew, RetryPeriod: e.retry,
		KeepOnExit: !s.options.gates.given.Enabled(gateReleaseOnExit()),
		DriverDown: s.driver.DownFor, DriverGrace: e.driverGrace, Registry: s.registry,
	}
	if e.enabled {
		// Never behind a rate limit: a busy leader must still renew.
		cfg.Leases = s.api.client(unlimited, 0).CoordinationV1().Leases(s.api.leaseNamespace)
	}
	inUse := inuse.NewChecker(s.cluster)
	guards := s.startGuards(inUse, services)
	guardedEnv := func(r *grantedRole) *role.Env {
		env := s.envFor(r.configuredRole)
		env.InUse, env.Guard = inUse, guards[r.spec.Name]
		return env
	}
	for _, r := range s.off {
		if err := s.startOff(r, guardedEnv(r.grantedRole), services); err != nil {
			return nil, err
		}
	}
	for _, r := range s.roles {
		env := guardedEnv(r)
		lead, err := r.role.Start(env)
		if err != nil {
			return nil, err
		}
		elected := leader.Role{
			Name: r.spec.Name, Lease: r.spec.Lease(s.driver.Name), Journaled: env.Journal.Store != nil,
			Lead:      func(won leader.Leadership) { lead(role.NewTerm(env, won)) },
			NewOutage: func() func() { return s.newOutage(env) },
		}
		if role.IsCombinable(r.spec) {
			elected.Combined = wellknown.CombinedLeaseName(s.driver.Name)
		}
		cfg.Roles = append(cfg.Roles, elected)
	}
	return leader.New(cfg), nil
}

func (s *sidecar) newOutage(env *role.Env) (tell func()) {
	outage := &report.Outage{Events: s.events}
	return func() {
		if down := s.driver.Ready(); down != nil && env.Waiting != nil {
			outage.Tell(env.Waiting(), down)
		}
	}
}

// startGuards starts those of all roles, since a role that runs elsewhere has its reasons too.
func (s *sidecar) startGuards(inUse *inuse.Checker, services *services) map[string]inuse.Reason {
	guards := map[string]inuse.Reason{}
	for _, spec := range s.options.specs {
		if spec.Guard == nil {
			continue
		}
		guards[spec.Name] = spec.Guard.New(role.GuardEnv{
			Cluster:     s.cluster,
			Driver:      s.driver,
			Host:        host{s},
			Journal:     s.journalToRead(spec, spec.Guard.Permissions, func(asker role.Spec) bool { return asker.Destroys }),
			GiveUpAfter: s.options.journal.giveUpAfter,
			Go:          services.run,
		})
		inUse.Add(guards[spec.Name])
	}
	return guards
}

func (s *sidecar) facts() role.Facts {
	gates := s.options.gates.given
	return role.Facts{
		Driver: s.driver, Gates: gates, Namespace: s.api.namespace, Restarted: s.restarted,
		Topology: s.driver.Capabilities.Topology && gates.Enabled(gateTopology()),
	}
}

func (s *sidecar) envFor(r *configuredRole) *role.Env {
	view := s.cluster.WithClient(s.api.limited())
	return &role.Env{
		Facts:        s.facts(),
		Tuning:       *r.tuning,
		LateCallWait: s.options.lateCallWait(*r.tuning),
		GiveUpAfter:  s.options.journal.giveUpAfter,
		Cluster:      view,
		Journal:      s.journalToWrite(r, view.Client),
		JournalOf: func(name string, read role.Permission) journal.Config {
			spec, _ := s.options.specs.Named(name)
			return s.journalToRead(spec, []role.Permission{read}, func(asker role.Spec) bool { return asker.Name == r.spec.Name })
		},
		Report: report.Config{
			Role: r.spec.Name, Events: s.events, Cluster: view,
			WriteStatus: !r.spec.NoVolumeMessage && s.has(r, []role.Permission{role.WriteVolumeStatus()}),
		},
		Granted:  func(permissions ...role.Permission) bool { return s.has(r, permissions) },
		Registry: s.registry,
		Queues:   s.queues,
		Host:     host{s},
	}
}

func (s *sidecar) roleNames() (names []string) {
	for _, r := range s.roles {
		names = append(names, r.spec.Name)
	}
	return names
}

// host implements role.Host.
type host struct{ s *sidecar }

func (h host) Runs(name string) bool { return slices.Contains(h.s.roleNames(), name) }
func (h host) NewClient(qps float32, burst int) kubernetes.Interface {
	return h.s.api.client(qps, burst)
}
func (h host) RunForProcess(run func(context.Context)) { h.s.services.run(run) }

func (h host) ReportUnready(consequence string, cause error) {
	h.s.reportUnready(h.s.services.ctx, consequence, cause)
}
