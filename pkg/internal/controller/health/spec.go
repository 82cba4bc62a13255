package health

import (
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	listIntervalFlag = "list-volumes-interval"
	getIntervalFlag  = "monitor-interval"
	nodeWatcherFlag  = "enable-node-watcher"
)

// Spec describes the health monitor.
func Spec() role.Spec {
	return role.Spec{
		Name:     wellknown.RoleHealthMonitor,
		OptIn:    true,
		RunsWith: wellknown.RoleAuditor,
		OnNode:   role.AlsoOnNode,
		Lease:    func(driver string) string { return wellknown.LeaseName(wellknown.RoleHealthMonitor, driver) },
		Permissions: append([]role.Permission{
			{Resource: "persistentvolumes", Verbs: "list watch", Cached: true},
			listEvents(),
		}, writeClaimStatus()...),
		Upstream: &role.Upstream{
			Flags:       "enable-node-watcher? list-volumes-interval monitor-interval node-list-add-interval resync volume-list-add-interval",
			StopsAtWord: true,
			NotCombined: true,
			KeptFor:     nodeWatcherFlag,
		},
		Tuning: &role.Tuning{
			Timeout: 15 * time.Second, Resync: time.Minute, Workers: 10, Backoff: role.DefaultBackoff(),
			Lacks: "default-fstype extra-create-metadata",
		},
		StrictFlags: true,
		New:         newRole,
	}
}

func listEvents() role.Permission {
	return role.Permission{
		Resource: "events", Verbs: "list",
		Need: role.Optional, Without: "a restart repeats the Warnings of unhealthy volumes",
	}
}

func writeClaimStatus() []role.Permission {
	const without = "no health status on claims"
	return []role.Permission{
		{Resource: "persistentvolumeclaims", Verbs: "list watch", Need: role.Optional, Without: without},
		{Resource: "persistentvolumeclaims/status", Verbs: "patch", Need: role.Optional, Without: without, BeyondUpstream: true},
	}
}

// options are the health monitor's own flags.
type options struct {
	listInterval, getInterval time.Duration
	isWanted                  bool
	flags                     *role.Flags
}

func newRole(f *role.Flags) role.Role {
	o := &options{flags: f}
	f.BoolVar(&o.isWanted, "check-health", true, "With false the healthmonitor stays off, which the auditor otherwise brings along.")
	f.DurationVar(&o.listInterval, listIntervalFlag, 5*time.Minute,
		"Pause between two checks of health, with a driver that lists it. By default at most --audit-interval.")
	f.DurationVar(&o.getInterval, getIntervalFlag, time.Minute, "The same with a driver that is asked about each volume.")
	f.Positive(listIntervalFlag, getIntervalFlag)

	const ignored = "Upstream's health monitor has it. It has no effect."
	watchesNodes := f.Bool(nodeWatcherFlag, false, ignored)
	f.Duration("node-list-add-interval", 5*time.Minute, ignored)
	f.Duration("volume-list-add-interval", 5*time.Minute, ignored)
	f.Check(func() error {
		if *watchesNodes {
			f.Warn("ignoring --" + nodeWatcherFlag + ": claims get no NodeFailed events; keep upstream's health monitor if you need them")
		}
		return nil
	})
	return o
}

func (o *options) Needs(facts role.Facts) role.Needs {
	switch {
	case !o.isWanted:
		return role.Needs{Idle: "--check-health is false"}
	case !facts.Driver.Capabilities.TellsHealth():
		return role.Needs{Idle: "the driver does not report its volumes' health: " +
			"it has neither the capability GET_VOLUME_HEALTH, nor VOLUME_CONDITION with LIST_VOLUMES or GET_VOLUME"}
	default:
		return role.Needs{}
	}
}

// interval is the pause between two passes. Health is part of an audit, so it is no staler than that unless a flag says so.
func (o *options) interval(lists bool) time.Duration {
	flag, interval := getIntervalFlag, o.getInterval
	if lists {
		flag, interval = listIntervalFlag, o.listInterval
	}
	if audit, err := o.flags.GetDuration("audit-interval"); err == nil && audit > 0 && !o.flags.Changed(flag) {
		return min(interval, audit)
	}
	return interval
}

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	var claims *claimStatus
	if env.Granted(writeClaimStatus()...) {
		claims = &claimStatus{client: env.Cluster.Client.CoreV1(), cache: env.Cluster.AddClaimCache(showsProblems)}
	}
	gauges := newMetrics(env.Registry)
	return func(term *role.Term) {
		m := newMonitor(env, claims, term.Check)
		c := &checker{
			monitor: m, driver: term.Driver, able: env.Driver.Capabilities, interval: o.interval(env.Driver.Capabilities.ListsHealth()),
		}
		gauges.leading.Store(c)
		defer gauges.leading.Store(nil)
		term.Run(m.plan(c.run))
	}, nil
}
