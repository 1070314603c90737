# kubectl -n argocd patch configmap argocd-cm --patch-file health-check.yaml
data:
  resource.customizations.health.kvpush.io_DisaggregatedInference: |
    -- Argo CD gives a check no string or math library.
    if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the kvpush operator."}
    end
    local conditions = {}
    for _, condition in ipairs(obj.status.conditions) do
      conditions[condition.type] = condition
    end
    local ready, progressing, degraded = conditions.Ready, conditions.Progressing, conditions.Degraded
    if degraded.status == "True" then
      -- A place in a queue is no fault.
      return {status = degraded.reason == "SchedulingGated" and "Progressing" or "Degraded", message = degraded.message}
    end
    if progressing.status == "True" then
      return {status = progressing.reason == "Paused" and "Suspended" or "Progressing", message = progressing.message}
    end
    if ready.reason == "Suspended" or ready.reason == "ScaledToZero" then
      return {status = "Suspended", message = ready.message}
    end
    if ready.status ~= "True" then
      return {status = "Progressing", message = ready.message}
    end
    local transfer = conditions.TransferHealthy
    return {status = "Healthy", message = transfer.status == "False" and transfer.message or ready.message}
