package wellknown

// AnnPolicyControllers (on an admission policy): The sidecars whose images it swaps, as in `--controllers`.
const AnnPolicyControllers = Prefix + "controllers"

// PolicyName names the admission policy, and its binding, for the pods of one service account.
func PolicyName(namespace, account string) string { return "outrigger." + namespace + "." + account }
