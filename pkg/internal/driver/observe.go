package driver

import (
	"context"
	"strconv"
	"time"

	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"
)

// callInfo tells the interceptor about a call.
type callInfo struct {
	grpc.EmptyCallOption
	migrated bool
	secrets  map[string]string
}

// intercept measures each call, and logs it from verbosity 5.
func (d *Connection) intercept(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	var info callInfo
	for _, option := range options {
		if given, ok := option.(callInfo); ok {
			info = given
		}
	}
	start := time.Now()
	err := invoke(ctx, method, request, reply, conn, options...)
	result := status.Convert(err)
	// The driver's side of a deadline can fire a moment before ours.
	if timedOut := ctx.Err() != nil || result.Code() == codes.DeadlineExceeded || result.Code() == codes.Canceled; !timedOut {
		d.noteAnswer()
	}
	if d.operations != nil {
		labels := []string{method, result.Code().String()}
		if d.migratable {
			labels = append(labels, strconv.FormatBool(info.migrated))
		}
		d.operations.WithLabelValues(labels...).Observe(time.Since(start).Seconds())
	}
	if logger := klog.FromContext(ctx).V(5); logger.Enabled() {
		show := func(text string) string {
			text = redact(text, info.secrets)
			if d.cfg.MaxLogLength > 0 && len(text) > d.cfg.MaxLogLength {
				return text[:d.cfg.MaxLogLength] + " [cut]"
			}
			return text
		}
		logger.Info("Called the driver", "method", method, "code", result.Code().String(), "message", show(result.Message()),
			"request", show(protosanitizer.StripSecrets(request).String()), "reply", show(protosanitizer.StripSecrets(reply).String()))
	}
	return err
}

func (d *Connection) registerUp() {
	options := prometheus.GaugeOpts{Name: "outrigger_driver_up", Help: "1 while the driver answers on its socket."}
	d.cfg.Registry.MustRegister(prometheus.NewGaugeFunc(options, func() float64 {
		if d.Ready() == nil {
			return 1
		}
		return 0
	}))
}

// registerOperations registers upstream's histogram, whose labels depend on the driver.
func (d *Connection) registerOperations(name string) {
	labels := []string{"method_name", "grpc_status_code"}
	d.migratable = d.cfg.Migratable(name)
	if d.migratable {
		labels = append(labels, "migrated")
	}
	d.operations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:        "csi_sidecar_operations_seconds",
		Help:        "Duration of calls to the CSI driver. One that replaces an in-tree plugin has the label migrated too.",
		ConstLabels: prometheus.Labels{"driver_name": name},
		Buckets:     []float64{.1, .25, .5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600},
	}, labels)
	d.cfg.Registry.MustRegister(d.operations)
}
