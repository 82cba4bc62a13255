package app

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// accessPoll is how often a role that is off asks for its permissions again, and looks for objects that wait for it.
const accessPoll = 5 * time.Second

// offRole lacks permissions that it cannot do without. It is a standby that never runs for its Lease: it keeps
// the caches that it may, so that its guards hold and it knows which objects to tell.
type offRole struct {
	*grantedRole
	missing []cluster.Rule
}

// cause puts the rules last, since an event may cut them short.
func (r offRole) cause() error {
	return fmt.Errorf("the %s is off: it lacks permissions. Add these rules, and it starts by itself: %s", r.spec.Name, listRules(r.missing))
}

// unwatchable returns the resources of which it can keep no cache.
func (r offRole) unwatchable() (resources []string) {
	for _, rule := range r.missing {
		if slices.Contains(rule.Verbs, "list") || slices.Contains(rule.Verbs, "watch") {
			resources = append(resources, rule.Resource)
		}
	}
	return resources
}

// startedRoles returns those that run and those that are off.
func (s *sidecar) startedRoles() []*grantedRole {
	all := slices.Clone(s.roles)
	for _, r := range s.off {
		all = append(all, r.grantedRole)
	}
	return all
}

// announceOff shows the roles that are off in the log and the metrics.
func (s *sidecar) announceOff(ctx context.Context) {
	gauge := prometheus.NewGaugeVec(
		prometheus.GaugeOpts{Name: "outrigger_role_off", Help: "1 while a role is off for lack of a permission."}, []string{"role"})
	for _, r := range s.roles {
		gauge.WithLabelValues(r.spec.Name).Set(0)
	}
	for _, r := range s.off {
		gauge.WithLabelValues(r.spec.Name).Set(1)
		klog.FromContext(ctx).Error(r.cause(), "A role is off")
	}
	s.registry.MustRegister(gauge)
}

// whyOff returns the cause of each role that is off. It is safe to call once s.leaders is set.
func (s *sidecar) whyOff() (causes []error) {
	for _, r := range s.off {
		causes = append(causes, r.cause())
	}
	return causes
}

// startOff prepares a role that is off, and has it tell the objects that wait for it.
func (s *sidecar) startOff(r offRole, env *role.Env, services *services) error {
	env.Cluster = env.Cluster.WithoutCaches(r.unwatchable())
	if _, err := r.role.Start(env); err != nil || env.Waiting == nil {
		return err
	}
	outage := &report.Outage{Events: s.events}
	services.run(func(ctx context.Context) {
		if s.cluster.WaitLoaded(ctx) == nil {
			syncx.Every(ctx, accessPoll, func() { outage.TellOff(env.Waiting(), r.cause()) })
		}
	})
	return nil
}

// untilGranted returns a context that ends when any rule that a role is off for has been granted in full.
func (s *sidecar) untilGranted(ctx context.Context) context.Context {
	var rules []cluster.Rule
	for _, r := range s.off {
		rules = append(rules, r.missing...)
	}
	ctx, stop := context.WithCancel(ctx)
	client := s.api.client(unlimited, 0)
	go func() {
		defer stop()
		for syncx.Sleep(ctx, accessPoll) {
			access, err := cluster.Review(ctx, client, rules)
			if err == nil && len(access.Missing(rules...)) < len(rules) {
				klog.FromContext(ctx).Info("Permissions were granted; restarting the roles")
				return
			}
		}
	}()
	return ctx
}
