package report

import (
	"context"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
)

// Call is the problem of a failed driver call. Aborted is the driver saying that it is still at work.
func Call(err error) *Problem {
	if driver.CodeOf(err) == codes.Aborted {
		return Waitf("the driver is still working: %w", err).Costly()
	}
	return Fail(err)
}

// Secret reads the Secret for a call. Its problem wakes the key when the Secret can be read.
func Secret(ctx context.Context, secrets *cluster.Secrets, ref *corev1.SecretReference) (map[string]string, error) {
	data, err := secrets.Get(ctx, ref)
	if err == nil {
		return data, nil
	}
	problem := Fail(err).Poll(secrets.Changed(ref, nil)...)
	if apierrors.IsNotFound(err) {
		problem = problem.Hint("Create that Secret; the work resumes as soon as it is there")
	}
	return nil, problem
}
