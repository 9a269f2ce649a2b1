-- A selection is the pods that one label selector finds. pd:selections keeps the newest report
-- on each, {version, pods}, where the version is Kubernetes' resourceVersion.
--include lib/call
--export is_older, read_selection, read_claims

-- As text, because some clusters' versions have more digits than a double.
local function is_older(version, other)
  return #version < #other or (#version == #other and version < other)
end

local function read_selection(name)
  local stored = redis.call('HGET', key('selections'), name)
  return stored and cjson.decode(stored) or nil
end

-- Kubernetes may still list a pod whose IP it has given to the next one.
local function has_better_claim(pod, rival)
  if pod.uid ~= rival.uid then
    if pod.standing ~= rival.standing then
      return pod.standing > rival.standing
    end
    return pod.created > rival.created
  end
  return pod.role == rival.role and is_older(rival.version, pod.version)
end

-- Returns name -> version, address -> pod, and uid .. role -> pod for those that wait for an IP.
local function read_claims()
  local versions, claims, waiting = {}, {}, {}
  local names = redis.call('HKEYS', key('selections'))
  table.sort(names) -- so that a tie always goes the same way
  for _, name in ipairs(names) do
    local selection = read_selection(name)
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
