-- Starts or ends a drain for maintenance, or refuses that for all of the backends.
--
-- Input:  addresses
--         intent  'drain' or 'serve'
--         reason  text for people
--         force   whether the last serving backends of a role, for any model, may be drained
--         timeout  optional: milliseconds after which the replicas move its requests away
-- Result: how many of the addresses are done, or the reason for refusing
--include lib/fence
--include lib/fleet/backend

local addresses, intent, reason, force = input.addresses, input.intent, input.reason, input.force
local timeout = input.timeout

-- Backends with the same role and models are in the same pools, which may be hundreds.
local kinds, kind_named = {}, {}
for _, address in ipairs(addresses) do
  local known = glance_at(address, { 'role', 'state', 'models' })
  if not known.state or known.state == 'removed' then
    return address .. ' is not registered'
  elseif known.state == 'tainted' then
    return address .. ' is being removed; add it again first'
  elseif intent == 'drain' and not force and known.state == 'serving' then
    local name = known.role .. known.models
    if not kind_named[name] then
      kind_named[name], kinds[#kinds + 1], known.count = known, known, 0
    end
    local kind = kind_named[name]
    kind.count, kind.last = kind.count + 1, address
  end
end

local staying = {}
for _, kind in ipairs(kinds) do
  for _, pool in ipairs(pool_keys(kind.role, cjson.decode(kind.models), nil, {})) do
    staying[pool] = (staying[pool] or redis.call('ZCARD', pool)) - kind.count
    if staying[pool] == 0 then
      return kind.last .. ' is the last serving ' .. kind.role .. ' backend for its model; draining it needs force'
    end
  end
end

request_review()
return change_some(addresses, function(address)
  local backend = read_backend(address)
  backend.intent, backend.reason, backend.stamp = intent, reason, tostring(next_version())
  backend.deadline, backend.overdue = timeout and tostring(now() + timeout) or '0', '0'
  save_backend(backend, intent == 'drain' and 'drain' or 'undrain')
end)
