-- A worker is alive while its hash exists. `workers` scores each by its last heartbeat, until it is cleared up.

local function is_overdue(worker)
  return now - (tonumber(call('ZSCORE', key('workers'), worker)) or 0) > settings.death
end

-- Clear up after a worker, a chunk at a time. Returns whether there is more to do.
local function bury(worker)
  call('UNLINK', key('worker:' .. worker), key('mailbox:' .. worker))
  for _, duty in ipairs(call('SPOP', key('duties:' .. worker), settings.sweep_chunk)) do
    local id, name, call_id = string.match(duty, '^(.*):(.*):(.*)$')
    if id then operations.settle(id, name, call_id, 'stand-in') else remove_session(duty) end
  end
  if call('EXISTS', key('duties:' .. worker)) == 1 then return true end
  call('ZREM', key('workers'), worker)
  return false
end

-- Silence means death only if others were being heard all that time. Otherwise it was Redis that was away.
local function find_dead()
  local last, since = unpack(call('HMGET', key('pulse'), 'last', 'since'))
  if not last or now - last > settings.gap or now - since <= settings.death then return nil end
  return call('ZRANGE', key('workers'), '-inf', '(' .. (now - settings.death), 'BYSCORE', 'LIMIT', 0, 1)[1]
end

function operations.secret(candidate)
  call('SET', key('secret'), candidate, 'NX')
  keep(key('secret'), now + settings.retention)
  return call('GET', key('secret'))
end

function operations.replace(name, old, new, ttl)
  return call('GET', name) == old and call('SET', name, new, 'PX', ttl)
end

-- `cursor` and `received` say how far the mailbox was read. Returns whether the worker has just joined, and the secret.
function operations.heartbeat(cursor, received, secret)
  local worker, mailbox, pulse = key('worker:' .. me), key('mailbox:' .. me), key('pulse')
  local joined = call('HSETNX', worker, 'posted', 0)
  if call('EXISTS', mailbox) == 0 then
    call('XADD', mailbox, 'MAXLEN', 0, cursor, 'wake', '')  -- new mail sorts after the cursor, whatever the clock says
  else
    call('XTRIM', mailbox, 'MINID', cursor)
    call('XDEL', mailbox, cursor)
  end
  local waiting = call('XLEN', mailbox) > 0
  call('HSET', worker, 'received', waiting and received or call('HGET', worker, 'posted'))

  if now - (call('HGET', pulse, 'last') or 0) > settings.gap then call('HSET', pulse, 'since', now) end
  call('HSET', pulse, 'last', now)
  call('ZADD', key('workers'), now, me)
  for _, name in ipairs({worker, mailbox, pulse, key('workers'), key('duties:' .. me)}) do
    keep(name, now + settings.retention)
  end
  return {joined, operations.secret(secret)}
end

-- Returns whether there may be more to do.
function operations.reap()
  local worker = find_dead()
  if worker then bury(worker) end
  return worker ~= nil
end

function operations.leave()
  return bury(me)
end

operations.is_alive = is_alive

-- Of the sessions given, those that end with this worker take no more calls. Returns whether others owe them any.
function operations.wind_down(give_up, ...)
  local owed = false
  for _, id in ipairs({...}) do
    if call('HGET', key('session:' .. id), 'home') == me then
      call('HSET', key('session:' .. id), 'leaving', 1)
      local promises = call('HGETALL', key('promises:' .. id))
      for index = 1, #promises, 2 do
        if string.match(promises[index + 1], '^%S*') ~= me then
          local name, call_id = string.match(promises[index], '^(.*):(.*)$')
          if give_up == '1' then operations.settle(id, name, call_id, 'stand-in') else owed = true end
        end
      end
    end
  end
  return owed
end

-- An operation that is sent again gives its first result. A slot remembers its newest ticket only.
function operations.once(slot, ticket, operation, ...)
  if not is_alive(me) then return operations[operation](...) end
  local worker, field = key('worker:' .. me), 'receipt:' .. slot
  local newest, result = string.match(call('HGET', worker, field) or '0 ', '^(%d+) (.*)$')
  if newest == ticket then return cjson.decode(result) end
  result = operations[operation](...) or false
  if result ~= 'refused' and tonumber(newest) < tonumber(ticket) then
    call('HSET', worker, field, ticket .. ' ' .. cjson.encode(result))
  end
  return result
end

-- To the worker named, or else to all. If a live one has no room, nobody gets it.
function operations.send(body, only)
  local recipients = {}
  for _, worker in ipairs(only and {only} or call('ZRANGE', key('workers'), 0, -1)) do
    local posted, received = unpack(call('HMGET', key('worker:' .. worker), 'posted', 'received'))
    if posted then
      if posted - received < settings.mailbox_bytes and call('XLEN', key('mailbox:' .. worker)) < settings.mailbox_entries then
        table.insert(recipients, worker)
      elseif not is_overdue(worker) then
        return 'refused'
      end
    end
  end
  for _, worker in ipairs(recipients) do post(worker, 'mail', body) end
end
