-- A selection is the pods that one label selector finds. `selections` keeps the newest report on
-- each, {version, pods}, where the version is Kubernetes' resourceVersion and the pods are JSON text.
local selections = {}

-- As text, because some clusters' versions have more digits than a double.
function selections.is_older(version, other)
  return #version < #other or (#version == #other and version < other)
end

function selections.read(tx, name)
  local stored = redis.call('HGET', tx:key('selections'), name)
  return stored and cjson.decode(stored) or nil
end

function selections.store(tx, report)
  redis.call('HSET', tx:key('selections'), report.name, cjson.encode({ version = report.version, pods = report.pods }))
end

-- Kubernetes may still list a pod whose IP it has given to the next one.
local function has_better_claim(pod, rival)
  if pod.uid == rival.uid then
    return pod.role == rival.role and selections.is_older(rival.version, pod.version)
  end
  return pod.standing > rival.standing or (pod.standing == rival.standing and pod.created > rival.created)
end

-- Returns name -> version, address -> pod, and uid .. role -> pod for those that wait for an IP.
function selections.claims(tx)
  local versions, claims, waiting = {}, {}, {}
  local names = redis.call('HKEYS', tx:key('selections'))
  table.sort(names) -- so that a tie always goes the same way
  for _, name in ipairs(names) do
    local selection = selections.read(tx, name)
    versions[name] = selection.version
    for _, pod in ipairs(cjson.decode(selection.pods)) do
      pod.selection = name
      if pod.address == '' then
        waiting[pod.uid .. pod.role] = pod.standing > 0 and pod or nil
      elseif not claims[pod.address] or has_better_claim(pod, claims[pod.address]) then
        claims[pod.address] = pod
      end
    end
  end
  return versions, claims, waiting
end

return selections
