-- Starts or ends a drain for maintenance, or refuses that for all of the backends.
--
-- Input:  addresses
--         intent   'drain' or 'serve'
--         reason   text for people
--         force    whether the last serving backends of a role, for any model, may be drained
--         timeout  optional: milliseconds after which the replicas move its requests away
-- Result: how many of the addresses are done, or the reason for refusing
local backends, pools = require('fleet/backends'), require('fleet/pools')

local function refusal_of(tx, addresses, is_guarded)
  local kinds, staying = {}, {} -- backends with the same role and models are in the same pools, which may be hundreds
  for _, address in ipairs(addresses) do
    local known = backends.glance(tx, address, { 'role', 'state', 'models' })
    if not known.state or known.state == 'removed' then
      return address .. ' is not registered'
    elseif known.state == 'tainted' then
      return address .. ' is being removed; add it again first'
    elseif is_guarded and known.state == 'serving' then
      local name = known.role .. known.models
      if not kinds[name] then
        kinds[name], kinds[#kinds + 1], known.count = known, known, 0
      end
      kinds[name].count, kinds[name].last = kinds[name].count + 1, address
    end
  end
  for _, kind in ipairs(kinds) do
    for _, model in ipairs({ false, unpack(cjson.decode(kind.models)) }) do
      local key = pools.key(tx, kind.role, model)
      staying[key] = (staying[key] or redis.call('ZCARD', key)) - kind.count
      if staying[key] == 0 then
        return kind.last .. ' is the last serving ' .. kind.role .. ' backend for its model; draining it needs force'
      end
    end
  end
end

return require('transaction').run(function(tx, input)
  return refusal_of(tx, input.addresses, input.intent == 'drain' and not input.force)
    or tx:change_some(input.addresses, function(address)
      local backend = backends.read(tx, address)
      backend.intent, backend.reason, backend.stamp = input.intent, input.reason, tostring(tx:next_version())
      backend.deadline, backend.overdue = input.timeout and tostring(tx:now_ms() + input.timeout) or '0', '0'
      backends.save(tx, backend, input.intent == 'drain' and 'drain' or 'undrain')
      tx:set('review', 1)
    end)
end)
